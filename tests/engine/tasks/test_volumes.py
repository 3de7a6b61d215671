"""Segmenting NIfTI volumes: the model against plain torch, the common grid, and results on each input's own."""

import json

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.dense import (
    VOLUME_MODEL,
    import_monai,
    job,
    randomised_experiment,
    run_job,
    write_scenes,
    write_volume,
    write_volumes,
)
from tests.support.reference import assert_equal, gradients
from tests.support.runs import cli, losses, without_pictures
from vit2d.engine import Predictor
from vit2d.engine.config import load_config
from vit2d.engine.inference import evaluate
from vit2d.engine.training import Preview
from vit2d.engine.training.step import accumulate_gradients
from vit2d.models import InputError, load_model
from vit2d.models.parallel import fsdp_groups, slots

SPACINGS = ((1, 1, 1), (0.7, 1, 2.5), (2, 1.5, 1))


def one_step(given):
    experiment = randomised_experiment(given)
    task_model = experiment.task_model
    grid = task_model.grid
    batch = next(experiment.batches.between(1, 1))
    term = accumulate_gradients(task_model, fsdp_groups(task_model.model), batch, 1, grid.batch_axis.size)["loss"]
    return {
        "split": grid.token_split,
        "loss": grid.gather(term[None]).sum(),
        "gradients": gradients(task_model.model),
        "scores": evaluate(task_model, experiment.validation).scores,
    }


@pytest.mark.parametrize("decoder", ["linear", "dpt"])
def test_one_volume_is_split_over_four_ranks(ranks, tmp_path, decoder):
    """Three layers of patches leave one rank without a band."""
    write_volumes(tmp_path, spacings=SPACINGS)
    task = {"name": "segmentation", "decoder": decoder}
    given = job(tmp_path, task, VOLUME_MODEL | {"depth": 4}) | {"train.batch_size": 1, "data.max_val_samples": 1}
    expected = one_step(given)
    for grid, split in (("2x2", 2), ("4x1", 4)):
        found = ranks(4, one_step, given | {"parallel.grid": grid})[0]
        assert found["split"] == split
        assert_equal(found["loss"], expected["loss"])
        assert_equal(found["gradients"], expected["gradients"])
        assert found["scores"] == pytest.approx(expected["scores"], rel=1e-9)


def test_the_head_is_a_transposed_convolution_and_the_loss_monais(tmp_path):
    write_volumes(tmp_path)
    given = job(tmp_path, {"name": "segmentation", "detail": 2, "layers": -1}, VOLUME_MODEL | {"tubelet_size": 3})
    experiment = randomised_experiment(given)
    task_model = experiment.task_model
    batch = next(experiment.batches.between(1, 1))
    state = {slot.name: slot.read() for slot in slots(task_model.model)}
    with torch.no_grad():
        (tokens,) = task_model.backbone.block_slices(batch.inputs, [1])
    tokens = F.layer_norm(tokens[:, 1:], (15,), state["decoder.norms.0.weight"], state["decoder.norms.0.bias"], 1e-6)
    kernel = torch.cat([state["decoder.linears.0.weight"].T, state["decoder.linears.0.bias"][None]]).view(
        16, 3, 2, 2, 2
    )
    cells = F.conv_transpose3d(F.pad(tokens, (0, 1), value=1).mT.unflatten(2, (2, 2, 3)), kernel, stride=2)
    logits = F.interpolate(cells, (6, 8, 12), mode="trilinear")
    masks = batch.targets["mask"].long()
    one_hot = F.one_hot(masks.clamp(min=0), 3).movedim(-1, 1)
    dice = import_monai().losses.MaskedDiceLoss(batch=True)(logits.softmax(1), one_hot, (masks >= 0)[:, None])
    found = accumulate_gradients(task_model, fsdp_groups(task_model.model), batch, 1, 1)["loss"]
    assert_equal(found, F.cross_entropy(logits, masks, ignore_index=-1) + dice)


def test_a_window_is_of_the_volume_at_the_common_spacing(tmp_path):
    image, mask = write_volumes(tmp_path, spacings=SPACINGS)[1]  # stored as PIL, and its mask as RAS
    experiment = randomised_experiment(job(tmp_path, model=VOLUME_MODEL))
    steps = experiment.task_model.preprocessing
    assert (steps.spacing, steps.orientation, steps.standardises) == ((1, 1, 1), "SPL", True)

    def resampled(values, mode):
        turned = torch.tensor(values.T[:, ::-1, ::-1].copy()).float()
        return F.interpolate(turned[None, None], (15, 8, 8), mode=mode)[0, 0, 4:10]

    scenes = experiment.validation.windows.scenes
    sample = scenes.transform(scenes[1].window((4, 0, -3)))
    scores = resampled((image - image.mean()) / image.std(), "trilinear")
    torch.testing.assert_close(sample["image"][0, :, :, 3:11], scores, atol=1e-5, rtol=0)
    assert torch.equal(sample["mask"], F.pad(resampled(mask, "nearest-exact").short(), (3, 1), value=-1))


def test_logits_are_resampled_to_the_files_own_voxels(tmp_path):
    """One window holds all of this volume, so its prediction is the trilinear resize of the model's output."""
    write_volumes(tmp_path)
    for split in ("train", "val"):
        for path in (tmp_path / split / "masks").iterdir():
            write_volume(path, np.asarray(nibabel.load(path).dataobj, np.float32) / 3)
    with without_pictures():
        run_job(job(tmp_path, "pixel_regression", VOLUME_MODEL))
    values = np.random.default_rng(1).random((4, 16, 3), dtype=np.float32)
    (record,) = Predictor(tmp_path / "run")(write_volume(tmp_path / "a.nii", values, (3, 0.5, 2)))
    turned = torch.tensor(((values - values.mean()) / values.std()).T[:, ::-1, ::-1].copy())
    outputs = load_model(tmp_path / "run", quiet=True)[0].eval()(
        F.interpolate(turned[None, None], (6, 8, 12), mode="trilinear")
    )
    expected = F.interpolate(outputs.detach(), (3, 16, 4), mode="trilinear")[0, 0].numpy()[:, ::-1, ::-1].T
    np.testing.assert_allclose(record["values"][0], expected, atol=1e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run from 2D weights, and its validation images and masks."""
    root = tmp_path_factory.mktemp("volumes")
    write_scenes(root / "flat")
    with without_pictures():
        run_job(job(root / "flat"))
    pairs = write_volumes(root, spacings=SPACINGS)
    run_job(job(root) | {"model": {"weights": root / "flat/run", **VOLUME_MODEL}})
    return root, pairs


def test_any_stored_orientation_gives_the_same_mask_on_its_own_grid(trained, tmp_path, capsys):
    root, pairs = trained
    names = {"RAS": "a.nii", "LPS": "b.nii.gz", "IRA": "c.nii.gz", "ASL": "d.nii"}
    for orientation, name in names.items():
        write_volume(tmp_path / "in" / name, pairs[0][0], (0.8, 1.3, 2), orientation)
    assert cli(capsys, "predict", root / "run", tmp_path / "in", "--output", tmp_path / "out")[0] == 0
    first = np.asarray(nibabel.load(tmp_path / "out/a.nii").dataobj)
    assert len(np.unique(first)) > 1
    for name, record in zip(names.values(), Predictor(root / "run")(tmp_path / "in"), strict=True):
        source, mask = (nibabel.load(tmp_path / folder / name) for folder in ("in", "out"))
        assert (mask.shape, mask.header.get_zooms()) == (source.shape, source.header.get_zooms())
        np.testing.assert_array_equal(mask.affine, source.affine)
        np.testing.assert_array_equal(nibabel.as_closest_canonical(mask).dataobj, first)
        np.testing.assert_array_equal(record["mask"], mask.dataobj)


def test_dice_is_that_of_each_written_case_and_class(trained, tmp_path, capsys):
    root, pairs = trained
    assert cli(capsys, "predict", root / "run", root / "val/images", "--output", tmp_path / "out")[0] == 0
    assert "val/images/2.nii.gz" in cli(capsys, "eval", root / "run", "--output", tmp_path / "scores.json")[1]
    scores = json.loads((tmp_path / "scores.json").read_text())
    expected = []
    for index, (_, true) in enumerate(pairs):
        predicted = np.asarray(nibabel.as_closest_canonical(nibabel.load(tmp_path / f"out/{index}.nii.gz")).dataobj)
        one_hot = [F.one_hot(torch.tensor(one.astype(int)), 3).movedim(-1, 0)[None] for one in (predicted, true)]
        expected.append(
            100 * import_monai().metrics.compute_dice(*one_hot, include_background=False, ignore_empty=False)[0]
        )
    found = [list(case["dice"].values()) for case in scores["cases"]]
    np.testing.assert_allclose(found, np.stack(expected), atol=1e-4)
    assert scores["dice"] == pytest.approx(np.mean(expected), abs=1e-4)


@pytest.mark.slow
def test_a_model_of_volumes_exports_embeds_and_resumes(trained, tmp_path, capsys):
    root, _ = trained
    assert cli(capsys, "export", root / "run", tmp_path / "m.onnx")[0] == 0  # which compares their outputs
    assert cli(capsys, "export", root / "run", tmp_path / "whole")[0] == 0
    assert load_model(tmp_path / "whole", quiet=True)[1].preprocessing.spacing == (1, 1, 1)
    assert Predictor(root / "run").features(root / "val/images").shape == (3, 15)
    given = job(root, model=VOLUME_MODEL) | {"train.epochs": 1, "train.batch_size": 2}
    with without_pictures():
        run_job(given | {"output": tmp_path / "one", "train.max_steps": None})
        run_job(given | {"output": tmp_path / "two"})
        run_job(given | {"output": tmp_path / "two", "train.max_steps": None})
    assert len(losses(tmp_path / "two")) > 2
    assert losses(tmp_path / "two") == losses(tmp_path / "one")


def test_ct_is_clipped_to_the_range_of_its_labelled_voxels(tmp_path):
    values = np.full((12, 12, 12), -1000, np.int16)
    values[2:10, 2:10, 2:10] = np.linspace(20, 120, 512).reshape(8, 8, 8)
    for number in range(3):
        write_volume(tmp_path / f"imagesTr/{number}.nii.gz", values - np.int16(number) * (values < 0))
        write_volume(tmp_path / f"labelsTr/{number}.nii.gz", np.uint8(values > 0))
    preview = Preview.of(load_config(None, given=job(tmp_path, model=VOLUME_MODEL)))
    assert preview.preprocessing.value_range == pytest.approx((20, 119.5), abs=0.6)
    assert not preview.preprocessing.standardises
    assert preview.unreadable_samples() == []


def in_metres(root):
    for name in ("images/1.nii.gz", "masks/1.nii"):
        write_volume(root / "val" / name, np.eye(4, dtype=np.uint8)[None], (0.001,) * 3)


def cut_short(root):
    path = root / "train/images/0.nii.gz"
    path.write_bytes(path.read_bytes()[:-300])


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        (lambda root: None, {}, r"volumes of about 9x9x12 voxels.*\n  num_frames: 12\n  tubelet_size: 4"),
        (cut_short, VOLUME_MODEL, r"images/0\.nii\.gz cannot be read"),
        (
            lambda root: write_volume(root / "val/masks/1.nii", np.zeros((12, 8, 6), np.uint8), (1, 1, 1.1)),
            VOLUME_MODEL,
            r"masks/1\.nii lies on another grid than its image",
        ),
        (
            lambda root: write_volume(root / "train/images/1.nii.gz", np.ones((12, 8, 6, 4), np.uint8)),
            VOLUME_MODEL,
            "has 4 channels",
        ),
        (in_metres, VOLUME_MODEL, r"voxels of 0\.001 x 0\.001 x 0\.001 mm"),
    ],
)
def test_mistakes_in_volumes_are_named(tmp_path, change, model, message):
    write_volumes(tmp_path)
    change(tmp_path)
    with pytest.raises(InputError, match=message):
        run_job(job(tmp_path, model=model))
