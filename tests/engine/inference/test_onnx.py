"""`vit2d export --format onnx`. Tracing takes seconds, so few of these are quick tests."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.reference import assert_equal, batch
from tests.support.runs import ROOT, SAMPLES, cli
from tests.support.stored import CLASSES, write_segmenter, write_variant
from vit2d.engine import Predictor
from vit2d.models import load_model
from vit2d.models.weights import onnx_export

SCRIPT = re.findall(r"```python\n(.*?)```", (ROOT / "docs/inference.md").read_text(), re.S)[-1]
COLOURS = {"reading": "colours", "values": [0, 0x00C800, 0xFF0009], "ignored": []}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outputs_and_metadata(path, images):
    session = onnxruntime.InferenceSession(path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    return torch.from_numpy(session.run([metadata["output"]], {"images": images.float().numpy()})[0]), metadata


@pytest.mark.parametrize(
    "recorded", [{"window_overlap": 0.5}, pytest.param({"fit": "resize", "masks": COLOURS}, marks=pytest.mark.slow)]
)
def test_the_script_in_the_docs_gives_predicts_masks(capsys, recorded):
    reference = write_segmenter(Path("w.safetensors"), **recorded)
    status, _, errors = cli(capsys, "export", "w.safetensors", "m.onnx", "--format", "onnx")
    assert (status, errors) == (0, "")
    images = batch(5)[0]
    logits, metadata = outputs_and_metadata("m.onnx", images)
    assert_equal(logits.double(), reference(images), 1e-4)
    assert metadata["class_names"] == CLASSES

    Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 41, 3), dtype=np.uint8)).save("a.png")
    cli(capsys, "predict", "w.safetensors", "a.png", "--output", "masks")
    subprocess.run([sys.executable, "-c", SCRIPT, "m.onnx", "a.png", "mask.png"], check=True, timeout=60)
    np.testing.assert_array_equal(Image.open("mask.png"), Image.open("masks/a.png"))
    np.testing.assert_array_equal(Image.open("mask.png"), Predictor("w.safetensors")("a.png")[0]["picture"])
    assert len(np.unique(Image.open("mask.png"))) > 1


def test_adapters_on_a_quantized_base_export_with_external_data(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(SAMPLES / "format-3")
    monkeypatch.setattr(onnx_export, "_MOST_BYTES_INSIDE", 0)
    assert "Keep the two together" in cli(capsys, "export", "run", tmp_path / "out/m.onnx")[1]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["m.onnx", "m.onnx.data"]
    expected = load_file("expected.safetensors")
    assert_equal(outputs_and_metadata(tmp_path / "out/m.onnx", expected["images"])[0], expected["logits"], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "recorded"),
    [
        ("multilabel", {"output": "logits", "threshold": 0.5}),
        ("regression", {"output": "values", "class_names": ["age"]}),
        ("mae", {"output": "features", "input_size": [3, 8, 8]}),
    ],
)
def test_other_tasks_give_load_models_outputs(capsys, task, recorded):
    run = SAMPLES / "format-2" / task
    cli(capsys, "export", run, "m.onnx")
    images = batch(5, (3, 8, 8))[0].float()
    outputs, metadata = outputs_and_metadata("m.onnx", images)
    assert_equal(outputs, load_model(run)[0].eval()(images), 1e-4)
    assert (recorded | {"task": task}).items() <= metadata.items()


@pytest.mark.slow
def test_attention_pooling_takes_any_batch_size(capsys):
    reference = write_variant(Path("w.safetensors"), "one head")
    cli(capsys, "export", "w.safetensors", "m.onnx")
    images = batch(5)[0].float()
    assert_equal(outputs_and_metadata("m.onnx", images)[0], reference(images), 1e-4)


def test_a_file_that_computes_something_else_gets_no_name(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(onnx_export._OneInput, "forward", lambda self, images: images.flatten(1)[:, :1])
    assert "outputs differ" in cli(capsys, "export", SAMPLES / "format-2/regression", "out/m.onnx")[2]
    assert not list(tmp_path.glob("out/*"))


def test_refusals(capsys, monkeypatch):
    run = SAMPLES / "format-2/multilabel"
    Path("old.onnx").write_text("mine")
    refusals = {
        ("old.onnx",): "already exists",
        ("folder", "--format", "onnx"): "ends in .onnx",
        ("m.onnx", "--dtype", "bf16"): "written in fp32",
        ("m.onnx", "--set", "model.num_classes=9"): "untrained head",
        ("m.onnx", "--set", "task.threshold=0.1"): "and no others",
    }
    for arguments, message in refusals.items():
        assert message in cli(capsys, "export", run, *arguments)[2]
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert (
        cli(capsys, "export", run, "m.onnx")[2]
        == "error: an export to ONNX needs onnxscript: pip install 'vit2d[onnx]'\n"
    )
