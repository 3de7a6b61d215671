"""`Predictor`, against timm."""

import json
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image

from tests.support.pool import on_grids
from tests.support.runs import SAMPLES, cli, losses, train
from tests.support.stored import CLASSES, MASK_VALUES, normalised, write_segmenter, write_variant
from vit2d.engine import Predictor
from vit2d.models import InputError, load_model
from vit2d.models.checkpoint import best_checkpoint

PICTURES = np.random.default_rng(0).integers(256, size=(3, 12, 12, 3), dtype=np.uint8)


def attention_in_timm(reference, images):
    """Each block's probabilities, which are what the fused kernel gives for values that are an identity matrix."""
    kernel = F.scaled_dot_product_attention
    with patch.object(F, "scaled_dot_product_attention", wraps=kernel) as spy, torch.no_grad():
        reference(images)
    pairs = [call.args[:2] for call in spy.call_args_list]
    return [kernel(query, key, torch.eye(key.shape[2]).expand(*key.shape[:3], -1)).numpy() for query, key in pairs]


@on_grids("1x1", "2x2", slow=["2x2/2 native", "1x4"])
def test_predictions_features_and_attention_are_timms(grid, tmp_path):
    images = normalised(PICTURES)
    for name in ("dinov3", "sapiens2", "one head"):
        path = tmp_path / f"{name}{grid.rank}.safetensors"
        reference = write_variant(path, name)
        predictor = Predictor(path, grid=grid, top=7, overrides={"parallel.overlap": 2})
        with torch.no_grad():
            tokens = reference.forward_features(images)
            features = reference.forward_head(tokens, pre_logits=True)
            probabilities = reference(images).softmax(1)
        found = [{entry["label"]: entry["probability"] for entry in result["top"]} for result in predictor(PICTURES)]
        np.testing.assert_allclose([[one[name] for name in "abcdefg"] for one in found], probabilities, atol=1e-5)
        np.testing.assert_allclose(predictor.features(PICTURES), features, atol=1e-4)
        np.testing.assert_allclose(predictor.features(PICTURES, patches=True), tokens[:, -9:], atol=1e-4)
        attention = attention_in_timm(reference, images)
        np.testing.assert_allclose(predictor.attention(PICTURES), attention[1], atol=1e-5)
        np.testing.assert_allclose(predictor.attention(PICTURES[0], block=0), attention[0][:1], atol=1e-5)


@on_grids("1x1", "2x2")
def test_a_segmenter_gives_masks_of_any_size_and_its_backbones_features(grid, tmp_path):
    path = tmp_path / f"{grid.rank}.safetensors"
    reference = write_segmenter(path, window_overlap=0).float()
    predictor = Predictor(path, grid=grid)
    with torch.no_grad():
        masks = reference(normalised(PICTURES)).argmax(1).numpy()
        features = reference.backbone(normalised(PICTURES))
    np.testing.assert_allclose(predictor.features(PICTURES), features, atol=1e-4)
    wide, single = predictor([np.hstack(PICTURES), Image.fromarray(PICTURES[1])])
    np.testing.assert_array_equal(wide["mask"], np.hstack(masks))
    np.testing.assert_array_equal(single["picture"], np.array(MASK_VALUES)[masks[1]])
    assert predictor.class_names == CLASSES


@pytest.mark.parametrize("fit", ["windows", "resize"])
def test_a_segmenters_features_are_of_one_view_of_the_image_as_in_embed(tmp_path, capsys, fit):
    path = tmp_path / "w.safetensors"
    reference = write_segmenter(path, fit=fit).float()
    wide = Image.fromarray(np.hstack(PICTURES))
    wide.save(tmp_path / "wide.png")
    view = PICTURES[1] if fit == "windows" else np.array(wide.resize((12, 12), Image.Resampling.BICUBIC))
    with torch.no_grad():
        expected = reference.backbone(normalised(view[None]))
    np.testing.assert_allclose(Predictor(path).features(wide), expected, atol=1e-4)
    assert cli(capsys, "embed", path, tmp_path / "wide.png", "--output", tmp_path / "x.npz")[0] == 0
    with np.load(tmp_path / "x.npz") as written:
        np.testing.assert_allclose(written["features"], expected, atol=1e-4)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_every_kind_of_input_gives_what_predict_writes(tmp_path, capsys, task):
    run = SAMPLES / "format-2" / task
    path = tmp_path / "turned.png"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(PICTURES[0, ::-1, ::-1]).save(path, exif=exif)
    assert cli(capsys, "predict", run, path, "--output", tmp_path / "p.json")[0] == 0
    (written,) = json.loads((tmp_path / "p.json").read_text())
    predictor = Predictor(run, overrides={"train.batch_size": 1})
    unnamed = {key: value for key, value in written.items() if key != "path"}
    given = [Image.open(path), str(path), PICTURES[0], tmp_path, path.read_bytes()]
    assert predictor(given) == [unnamed, written, unnamed, written, unnamed]
    assert predictor([]) == []


def test_it_is_quiet_and_leaves_the_process_as_it_was(capfd):
    torch.backends.cuda.matmul.allow_tf32 = False  # torch's default, which an earlier run may have changed

    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    (result,) = Predictor(SAMPLES / "format-2/mae")(PICTURES[0])
    assert result["picture"].size == (8, 8)
    assert state() == before
    assert torch.is_grad_enabled()
    assert not torch.backends.cuda.matmul.allow_tf32
    assert capfd.readouterr() == ("", "")


def test_weights_without_a_head_give_features_and_bad_input_is_refused(tmp_path, capsys):
    reference = write_segmenter(tmp_path / "w.safetensors").float()
    cli(capsys, "export", tmp_path / "w.safetensors", tmp_path / "vit", "--format", "timm")
    predictor = Predictor(tmp_path / "vit", overrides={"data.skip_damaged": True})
    np.testing.assert_allclose(
        predictor.features(PICTURES), reference.backbone(normalised(PICTURES)).detach(), atol=1e-4
    )
    refusals = {
        "has no classification head": lambda: predictor(PICTURES),
        "blocks are 0 to 1": lambda: predictor.attention(PICTURES, block=2),
        "may or may not be normalised": lambda: predictor.features(normalised(PICTURES)),
        "not <class 'NoneType'>": lambda: predictor.features([None]),
        "needs rows and columns": lambda: predictor.features(PICTURES[0, :0]),
        "does not exist": lambda: predictor.features("missing.png"),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(InputError, match="image 0 is damaged"):
        predictor.features([b"no picture", PICTURES[0]])


@pytest.mark.slow
def test_best_takes_the_best_checkpoint(tmp_path):
    train(tmp_path, "optimizer.lr=0.0001")  # too slow to beat its first score
    assert not best_checkpoint(tmp_path).name.endswith(str(len(losses(tmp_path))))
    assert load_model(tmp_path, best=True)[1].source == str(best_checkpoint(tmp_path))
    assert Predictor(tmp_path, best=True)(PICTURES) == Predictor(best_checkpoint(tmp_path))(PICTURES)
    assert Predictor(tmp_path, best=True)(PICTURES) != Predictor(tmp_path)(PICTURES)
