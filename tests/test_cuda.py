"""NCCL and the GPU's kernels. These run on up to four GPUs, and skip without one."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.processes import on_ranks
from tests.support.reference import assert_equal, backward, batch, gradients, pair
from tests.support.runs import TINY, as_options, finish, losses, start, train
from vit2d.models import Grid, quantize
from vit2d.models.parallel import local, squarest

VISIBLE = os.environ["VIT2D_TEST_GPUS"]


@pytest.fixture(scope="module")
def gpus():
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {} if VISIBLE == "all" else {"CUDA_VISIBLE_DEVICES": VISIBLE}
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = min(4, int(subprocess.run(probe, env=environment, capture_output=True, check=True).stdout))
    if not count:
        pytest.skip("needs a GPU")
    return count, ",".join(map(str, range(count))) if VISIBLE == "all" else VISIBLE


def check_against_timm(count):
    grid = Grid(*squarest(count), device="cuda")
    images, labels = batch(7)
    for options in ({}, {"memory": "saving", "recompute": True}, {"offload": True}):
        reference, model = pair(grid, options)
        expected = reference(images)
        torch.nn.functional.cross_entropy(expected, labels).backward()
        assert_equal(backward(grid, model, images, labels), grid.split(expected.detach()))
        assert_equal(gradients(model), {name: parameter.grad for name, parameter in reference.named_parameters()})
        assert {local(p).device.type for p in model.parameters()} == {"cpu" if "offload" in options else "cuda"}
    assert_equal(quantize(model, "int8")(grid.split(images)), grid.split(expected), 0.1)


def test_logits_gradients_and_offload(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus[1])
    on_ranks(gpus[0], check_against_timm, gpus[0])


@pytest.mark.parametrize(
    "settings",
    [
        "train.tf32=false",
        "train.precision=bf16 train.compile=true",
        "train.precision=fp16 train.initial_scale=256",
        "parallel.offload=true",
    ],
)
def test_training_and_resuming_follow_the_cpu(gpus, tmp_path, settings):
    recipe = "model.drop_path_rate=0.2 train.ema_decay=0.9 augment.mixup=0.5"
    train(tmp_path / "cpu", recipe)
    for stop in ("train.max_steps=3", ""):
        options = as_options(f"{TINY} {recipe} {settings} {stop} parallel.device=cuda output={tmp_path}/gpu")
        status, output = finish(
            start(
                "vit2d", "train", "--nproc", gpus[0], "--config", "quickstart", *options, CUDA_VISIBLE_DEVICES=gpus[1]
            )
        )
        assert status == 0, output
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=0.03)
