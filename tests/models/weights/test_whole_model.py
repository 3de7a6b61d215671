"""`load_model` and `export` keep a model's decoder."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.pool import on_grids
from tests.support.reference import AWKWARD, assert_equal, batch, gradients, timm_model
from tests.support.runs import SAMPLES, cli
from tests.support.stored import CLASSES, PREPROCESSING, write_segmenter
from tests.support.tasks import transformers_mae
from vit2d.models import InputError, VisionTransformer2D, full_state_dict, load_model
from vit2d.models.architecture import Architecture
from vit2d.models.checkpoint import Description
from vit2d.models.weights import save_weights

IMAGES = batch(3)[0]


@on_grids("1x1", "2x2", "2x2/2 native", slow=["1x4", "4x1/4"])
def test_a_segmenter_gives_whole_logits_and_their_gradients(grid, tmp_path):
    path = tmp_path / f"{grid.rank}.safetensors"
    reference = write_segmenter(path)
    model, report = load_model(path, grid=grid, dtype=torch.float64, quiet=True)
    assert (report.class_names, report.preprocessing, report.unused) == (CLASSES, PREPROCESSING, [])
    with torch.no_grad():
        assert_equal(model.backbone(grid.split(IMAGES)), grid.split(reference.backbone(IMAGES)))
    expected = reference(IMAGES)
    logits = model(grid.split(IMAGES))
    assert_equal(logits, grid.split(expected))
    expected.square().sum().backward()
    (logits.square().sum() * grid.batch_axis.size).backward()
    wanted = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    assert_equal(gradients(model), wanted, 1e-8)


@on_grids("1x1", slow=["2x2", "2x2/2 native"])
def test_an_mae_gives_features_and_restores_as_transformers_does(grid, tmp_path):
    reference = transformers_mae(norm_pix_loss=True).eval()
    grid.world.on_first_rank(lambda: reference.save_pretrained(tmp_path))
    model, _ = load_model(tmp_path, grid=grid, quiet=True)
    images = IMAGES.float()
    noise = torch.rand(3, 9, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        outputs = reference(images, noise=noise)
        true = reference.patchify(images)
        restored = outputs.logits * (true.var(-1, keepdim=True) + 1e-6).sqrt() + true.mean(-1, keepdim=True)
        expected = reference.unpatchify(torch.where(outputs.mask[..., None].bool(), restored, true))
        assert_equal(model.reconstruct(grid.split(images), grid.split(noise.argsort(1))), grid.split(expected), 1e-4)
        assert (model.reconstruct(grid.split(images)) == grid.split(images)).sum() == len(grid.split(images)) * 3 * 48
        reference.vit.embeddings.config.mask_ratio = 0.0
        features = reference.vit(images).last_hidden_state[:, 0]
        assert_equal(model(grid.split(images)), grid.split(features), 1e-4)


@pytest.mark.parametrize("task", ["segmentation", "mae"])
def test_a_stored_run_and_its_default_export_are_whole(tmp_path, capsys, task):
    run = SAMPLES / "format-2" / task
    assert cli(capsys, "export", run, tmp_path / "export")[0] == 0
    for source in (run, tmp_path / "export"):
        assert_equal(full_state_dict(load_model(source)[0]), load_file(run / "model.safetensors"), 0)
    assert type(load_model(run, num_classes=0)[0]) is VisionTransformer2D


def test_a_decoder_takes_the_size_that_it_was_loaded_for(tmp_path):
    write_segmenter(tmp_path / "w.safetensors")
    images = torch.zeros(1, 3, 8, 20)
    assert load_model(tmp_path / "w.safetensors", img_size=(8, 20))[0](images).shape == (1, 3, 8, 20)
    with pytest.raises(InputError, match="pass img_size to load_model"):
        load_model(tmp_path / "w.safetensors", dynamic_img_size=True)[0](images)


def test_an_own_tasks_model_is_never_silently_cut_to_its_vit(tmp_path):
    reference = timm_model()
    state = {f"body.{name}": tensor for name, tensor in reference.state_dict().items()} | {"scale": torch.ones(1)}
    description = Description(Architecture(**AWKWARD), None, [], {"name": "Mine", "state": {}}, "body.")
    save_weights(tmp_path / "w.safetensors", state, description)
    with pytest.raises(InputError, match=r"holds scale beside its ViT.*Task Mine.*num_classes=7"):
        load_model(tmp_path / "w.safetensors")
    assert_equal(
        load_model(tmp_path / "w.safetensors", num_classes=7, dtype=torch.float64)[0](IMAGES), reference(IMAGES)
    )


@pytest.mark.parametrize("status", ["stopped", "failed", "running"])
def test_an_unfinished_run_is_exported_only_on_request(tmp_path, capsys, status):
    run = shutil.copytree(SAMPLES / "format-4/run", tmp_path / "run")
    (run / "status.json").write_text(json.dumps({"version": 1, "status": status, "step": 2}))
    checkpoint = run / "checkpoints/step-00000002"
    for source in (run, run / "checkpoints"):
        assert f"with --best, or by its folder, as {checkpoint}" in cli(capsys, "export", source, tmp_path / "a")[2]
    assert not (tmp_path / "a").exists()
    assert cli(capsys, "export", checkpoint, tmp_path / "a")[0] == 0
    assert cli(capsys, "export", run, tmp_path / "b", "--best")[0] == 0
