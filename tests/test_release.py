"""The two promises: what was written against a release keeps working, and what it stored still opens."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from tests.support.interface import interface
from tests.support.reference import (
    assert_equal,
)
from tests.support.runs import SAMPLES, cli, losses, without_pictures
from vit2d.engine import train
from vit2d.engine.data import Windows
from vit2d.engine.data.builtin import all_digits
from vit2d.models import InputError, load_model

RELEASE = SAMPLES / "release-0.1"
THEN = json.loads((RELEASE / "interface.json").read_text())


@pytest.fixture(scope="module")
def now():
    return json.loads(json.dumps(interface()))


@pytest.mark.parametrize("name", THEN["signatures"])
def test_a_released_call_means_what_it_meant(now, name):
    old = THEN["signatures"][name]
    new = now["signatures"][name]
    # No page of the docs showed the ViT's architecture passed by position, `quantization=` on a layer, or
    # DropPath's second argument.
    if name == "VisionTransformer2D":
        old = [parameter for parameter in old if parameter["kind"] == "KEYWORD_ONLY"]
    if name in ("ViTBlock2D", "ViTMLP2D", "ViTPatchEmbedding2D", "ViTSelfAttention2D"):
        old = [parameter for parameter in old if parameter["name"] != "quantization"]
    if name == "DropPath.forward":
        old = old[:2]
    positional = [parameter for parameter in old if parameter["kind"].startswith("POSITIONAL")]
    assert new[: len(positional)] == positional
    assert all(parameter in new for parameter in old)
    assert all(parameter["default"] or parameter["kind"].startswith("VAR") for parameter in new if parameter not in old)


@pytest.mark.parametrize("kind", ["config", "flags"])
def test_released_keys_and_flags_keep_their_defaults_and_choices(now, kind):
    for name, old in THEN[kind].items():
        new = now[kind][name]
        widened = {"choices": old["choices"]} | ({"required": True} if old.get("required") else {})
        assert set(old["choices"]) <= set(new["choices"]), name
        assert new | widened == old, name
    commands = {name.split()[0] for name in THEN["flags"]}
    assert not [
        n for n, new in now["flags"].items() if new["required"] and n.split()[0] in commands and n not in THEN["flags"]
    ]


def test_released_models_configs_and_imports_remain(now):
    for name, fields in THEN["models"].items():
        assert fields.items() <= now["models"][name].items(), name
    assert THEN["defaults"].items() <= now["defaults"].items()  # files leave defaults out
    assert set(THEN["configs"]) <= set(now["configs"])
    assert issubclass(InputError, ValueError)
    assert len(all_digits().images) == 1797


def resume(run, settings):
    changes = dict(setting.split("=") for setting in settings.split())
    return train(run / "config.yaml", {"output": run, "train.max_steps": None, **changes})


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
@pytest.mark.parametrize(
    "settings",
    [pytest.param("parallel.grid=4x1", marks=pytest.mark.slow), "parallel.transport=native parallel.overlap=2"],
)
@pytest.mark.core
def test_a_run_that_the_release_stopped_gets_the_releases_losses(ranks, tmp_path, optimizer, settings):
    run = shutil.copytree(RELEASE / optimizer, tmp_path / "run")
    ranks(4, resume, run, settings)
    assert losses(run) == pytest.approx(json.loads((RELEASE / "losses.json").read_text())[optimizer], rel=2e-6)


@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation", "mae"])
@patch.object(Windows, "need_blending", False)  # the scores were taken from each pixel's nearest window
def test_format_2_still_predicts_and_resumes(tmp_path, monkeypatch, capsys, task):
    """Each run was stopped at step 2 of 4. expected.json has its scores then, and the losses of an unbroken run."""
    monkeypatch.chdir(shutil.copytree(SAMPLES / "format-2", tmp_path / "sample"))
    expected = json.loads(Path("expected.json").read_text())[task]
    assert (
        cli(capsys, "eval", f"{task}/model.safetensors", "--config", f"{task}/config.yaml", "--output", "s.json")[0]
        == 0
    )
    scores = json.loads(Path("s.json").read_text())
    assert {name: scores[name] for name in expected["scores"]} == pytest.approx(expected["scores"], rel=1e-4)
    resume(Path(task), "")
    assert losses(task) == pytest.approx(expected["losses"], rel=1e-4)


def test_format_3_still_opens_and_resumes(tmp_path, monkeypatch):
    """LoRA over int8 on a DINOv3, stopped at step 2 of 4. The losses are those of an unbroken run."""
    monkeypatch.chdir(shutil.copytree(SAMPLES / "format-3", tmp_path / "sample"))
    expected = load_file("expected.safetensors")
    for source in ("run", "run/model.safetensors"):
        assert_equal(load_model(source)[0].eval()(expected["images"]), expected["logits"], 1e-5)
    resume(Path("run"), "")
    assert losses("run") == pytest.approx(expected["losses"].tolist(), rel=1e-4)


@pytest.mark.parametrize("sample", ["release-0.1/deep", "format-4"])
def test_a_run_on_deep_pixels_keeps_the_scale_and_splits_that_it_began_with(tmp_path, monkeypatch, sample):
    """Both are on a list of 12-bit PNGs with a split column, and were stopped at step 2 of 4."""
    monkeypatch.chdir(shutil.copytree(SAMPLES / sample, tmp_path / "sample"))
    expected = json.loads(Path("expected.json").read_text())
    resume(Path("run"), "")
    assert losses("run") == pytest.approx(expected["losses"], rel=1e-5)
    assert list(load_model("run/model.safetensors")[1].preprocessing.value_range or []) == expected["value_range"]


def test_stored_checksums_still_match_and_still_find_damage(tmp_path):
    run = shutil.copytree(SAMPLES / "format-4/run", tmp_path / "run")
    load_model(run)
    assert json.loads((run / "status.json").read_text())["version"] == 1
    path = run / "checkpoints/step-00000002/__0_0.distcp"
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(InputError, match="does not match its checksum"):
        load_model(run)


def test_format_1_still_opens_and_resumes(tmp_path):
    """The sample is a 2x2 run, stopped at step 3 of 10. expected.safetensors is from the same run, not stopped."""
    run = shutil.copytree(SAMPLES / "format-1/run", tmp_path / "run")
    expected = load_file(SAMPLES / "format-1/expected.safetensors")
    for source in (run, run / "model.safetensors"):
        model, report = load_model(source)
        assert_equal(model.eval()(expected["images"]), expected["logits"], 1e-5)
        assert report.class_names == list("0123456789")
        assert report.preprocessing.mean == (0.305,) * 3
    for scheme in ("int8", "fp8", "int4"):
        model, _ = load_model(SAMPLES / f"format-1/{scheme}")
        assert_equal(model.eval()(expected["images"]), expected[f"logits_{scheme}"], 1e-5)
    assert resume(run, "").best_step in (5, 10)
    assert losses(run) == pytest.approx(expected["losses"].tolist(), rel=1e-4)


LAST = SAMPLES / "release-b39e2e8"


@pytest.fixture
def last_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(LAST, tmp_path / "sample"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("run", ["classifier", "finetune", "lora", "segmentation", "deep"])
@without_pictures()
def test_a_run_that_the_last_release_stopped_evaluates_resumes_and_exports(last_release, capsys, run):
    """Its config leaves most keys unset, so today's recipe would give other losses."""
    expected = last_release[run]
    assert cli(capsys, "eval", run, "--output", "scores.json")[0] == 0
    scores = json.loads(Path("scores.json").read_text())
    assert (scores["loss"], scores["samples"]) == pytest.approx((expected["loss"], expected["samples"]), rel=1e-5)
    train(f"{run}.yaml", {"train.max_steps": 3})
    train(f"{run}.yaml")  # from a checkpoint of today's format
    assert losses(run) == pytest.approx(expected["losses"], rel=1e-4)
    assert cli(capsys, "export", run, "exported")[0] == 0
    images = load_file("expected.safetensors")["images"][:, : 1 if run == "deep" else 3]
    assert_equal(load_model("exported")[0].eval()(images), load_model(run)[0].eval()(images), 1e-5)


@without_pictures()
def test_a_segmenters_preprocessing_keeps_the_whole_image(last_release):
    image = Image.open("scenes/images/0.png")
    train("segmentation.yaml", {"output": "new", "train.max_steps": 1})
    for run in ("segmentation", "new"):
        steps = load_model(run)[1].preprocessing
        assert_equal(steps.apply(image, (8, 8)), steps.normalise(image), 0)


def test_the_last_releases_weights_give_its_outputs(last_release):
    expected = load_file("expected.safetensors")
    images = expected.pop("images")
    for source, logits in expected.items():
        assert_equal(load_model(source)[0].eval()(images), logits, 1e-5)
    assert load_model("early")[1].source.endswith(f"step-{last_release['early']['best_step']:08d}")


@without_pictures()
def test_a_run_of_a_shipped_config_goes_on_without_the_keys_that_the_config_has_gained(last_release):
    settings = json.loads(Path("vit_large.json").read_text())
    assert train("vit_large.yaml", settings["overrides"]).finished
    assert len(losses("vit_large")) == 4
    assert not load_model("vit_large")[0].architecture.no_embed_class


def test_the_first_releases_weights_read_deep_pixels_as_it_did():
    preprocessing = load_model(RELEASE / "deep/run/model.safetensors")[1].preprocessing
    for values in (np.int32([[[-5], [13107]]]), np.float32([[[0], [51]]]), np.float32([[[0], [0.2]]])):
        assert preprocessing.scaled(values).flatten().tolist() == pytest.approx([0, 0.2])
