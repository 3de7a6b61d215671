"""The programs of docs/extending.md."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F
from safetensors.torch import load_file
from timm.models import VisionTransformer

from tests.support.reference import assert_equal
from tests.support.runs import ROOT, cli, config, losses, metrics, prepared, train, write_images
from vit2d.engine import Predictor
from vit2d.engine.training import run_config
from vit2d.models import full_state_dict

pytestmark = pytest.mark.slow
FROM_PYTHON, DISTILLATION, CONTRASTIVE, OWN_LOOP = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_training_from_python(capsys):
    Path("quickstart.yaml").write_text("base: quickstart.yaml\ntrain: {epochs: 1, batch_size: 512}")
    exec(FROM_PYTHON, {})
    assert re.search(r"\{'step': 3.*\nruns/quickstart\S+ [\d.]+ 3\n$", capsys.readouterr().out, re.S)


def run(name, output, settings=""):
    return run_config(config(output, settings, name=name))


def in_timm(state):
    model = VisionTransformer(8, 4, num_classes=10, embed_dim=12, depth=2, num_heads=3)
    model.load_state_dict(state)
    return model


def test_distillation(ranks, capsys):
    Path("distill.py").write_text(DISTILLATION)
    train("runs/teacher", "optimizer.lr=0.5")
    experiment = prepared("unused", name="distill.py")
    batch, student = next(experiment.batches.between(1, 1)), in_timm(full_state_dict(experiment.task_model.model))
    logits, taught = student(batch.inputs), in_timm(load_file("runs/teacher/model.safetensors"))(batch.inputs)
    soft = F.kl_div((logits / 2).log_softmax(1), (taught / 2).softmax(1), reduction="batchmean")
    expected = (F.cross_entropy(logits, batch.targets["label"]) + 4 * soft) / 2

    run("distill.py", "whole")
    ranks(4, run, "distill.py", "parts", "train.max_steps=3")
    result = ranks(4, run, "distill.py", "parts", "parallel.grid=1x2 parallel.transport=native")[0]
    assert losses("parts")[0] == pytest.approx(expected.item(), rel=1e-5)
    assert losses("parts") == pytest.approx(losses("whole"), rel=1e-5)
    assert f"top-1 {result.scores['val_top1']:.2f}%" in cli(capsys, "eval", "parts")[1]


def features_of(weights, config_file):
    return Predictor(weights, config=config_file).features("x")


def test_a_contrastive_task_is_the_same_on_any_grid(ranks, capsys):
    Path("own.py").write_text(CONTRASTIVE)
    settings = "train.batch_size=7 train.freeze=patch_embed optimizer.layer_decay=0.5"
    run("own.py", "whole", settings)
    ranks(4, run, "own.py", "parts", f"{settings} train.max_steps=3")
    ranks(4, run, "own.py", "parts", f"{settings} parallel.grid=4x1")
    assert losses("parts") == pytest.approx(losses("whole"), rel=1e-5)
    assert load_file("parts/model.safetensors")["log_scale"] != 1

    options = ("--config", "own.py", "--set", "data.max_val_samples=21", "--set", "train.batch_size=7")
    assert f"loss {metrics('parts')[-1]['val_loss']:.4f}" in cli(capsys, "eval", "parts", *options)[1]
    assert "output [" in cli(capsys, "predict", "parts", write_images(Path("x"), {".": 1}), *options)[1]
    features = ranks(4, features_of, "parts", "own.py")[3]  # with the whole model, and then with the ViT alone
    np.testing.assert_allclose(features, features_of("parts", None), atol=1e-5)
    assert len(Predictor("parts", config="own.py")("x")[0]["output"]) > 1
    assert cli(capsys, "export", "parts", "timm", "--format", "timm")[0] == 0
    assert "cls_token" in load_file("timm/model.safetensors")


def own_loop(rows, cols, steps):

    path = Path(f"loop{os.getpid()}.py")
    path.write_text(OWN_LOOP.replace("2, 2, 6", f"{rows}, {cols}, {steps}"))
    variables = runpy.run_path(str(path))
    return variables["done"], full_state_dict(variables["model"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_saving_and_resuming_ones_own_loop(ranks, tmp_path, monkeypatch):
    _, expected = own_loop(1, 1, 9)
    (tmp_path / "parts").mkdir()
    monkeypatch.chdir(tmp_path / "parts")
    ranks(4, own_loop, 2, 2, 4)
    ranks(3, own_loop, 1, 3, 6)
    done, found = own_loop(1, 1, 9)
    assert done == 6
    # Adam turns the rounding noise in the key bias's gradient, which is 0, into steps.
    assert_equal(
        *({name: t for name, t in state.items() if "qkv.bias" not in name} for state in (found, expected)), 1e-4
    )
