"""The GPU's kernels, on one GPU, and NCCL, on four ranks. CPU ranks and the simulated GPU take what tests they can."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.support.pool import Pools
from tests.support.reference import assert_equal, assert_matches, backward, batch, gradients, pair
from tests.support.runs import (
    assert_same_progress,
    losses,
    metrics,
    prepared,
    run_to_end,
    train,
    train_in_two_goes,
    without_pictures,
)
from tests.support.tasks import TASKS, overrides, samples
from tests.support.tasks import settings as task_settings
from tests.support.variants import variant_pair
from vit2d import engine, models
from vit2d.models import Grid
from vit2d.models.parallel import local, process_count, squarest

VISIBLE = os.environ["VIT2D_TEST_GPUS"]
RECIPE = "model.drop_path_rate=0.2 train.ema_decay=0.9 augment.mixup=0.5"


@pytest.fixture(scope="module")
def gpus():
    """The environment in which processes see the GPUs, and pools of such processes."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {} if VISIBLE == "all" else {"CUDA_VISIBLE_DEVICES": VISIBLE}
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(probe, env=environment, capture_output=True, check=True).stdout)
    if not count:
        pytest.skip("needs a GPU")
    pools = Pools()
    yield ",".join(map(str, range(count))) if VISIBLE == "all" else VISIBLE, pools
    pools.close()


@pytest.fixture
def on_device(request, ranks):
    """Runs `function(device, *arguments)` on every rank."""
    if request.param == "simulated":
        simulator = request.getfixturevalue("simulator")
        return lambda function, *arguments: [simulator(function, "cuda", *arguments)]
    if request.param.endswith("CPUs"):
        return lambda function, *arguments: ranks(int(request.param[0]), function, "cpu", *arguments)
    visible, pools = request.getfixturevalue("gpus")

    def run(function, *arguments):
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=visible):
            return pools(4 if request.param == "NCCL" else 1, on_gpus, function, *arguments, timeout=150)

    return run


def on_gpus_and(*others):
    real = [pytest.param(name, marks=pytest.mark.gpu) for name in ("one GPU", "NCCL")]
    return pytest.mark.parametrize("on_device", [*others, *real], indirect=True)


def on_gpus(function, *arguments):
    """Ranks that outnumber the GPUs each play a node, so NCCL lets them share one and talks over loopback."""
    if torch.cuda.device_count() < process_count():
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"node-{os.environ['RANK']}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return function("cuda", *arguments)


def widest_grid():
    """Two ranks are two columns, since those have the collectives that are compiled."""
    return tuple(sorted(squarest(process_count())))


def on_widest_grid(device):
    rows, cols = widest_grid()
    return {"parallel.grid": f"{rows}x{cols}", "parallel.device": device, "parallel.transport": "native"}


def as_settings(values):
    return " ".join(f"{key}={value}" for key, value in values.items())


def check_against_timm(device, options):
    grid = Grid(*squarest(process_count()), device=device, transport="native")
    images, labels = batch(7)
    reference, model = pair(grid, options, depth=6)
    expected = reference(images)
    F.cross_entropy(expected, labels).backward()
    assert_equal(backward(grid, model, images, labels), grid.split(expected.detach()))
    assert_equal(gradients(model), {name: parameter.grad for name, parameter in reference.named_parameters()})
    assert {local(p).device.type for p in model.parameters()} == {"cpu" if "offload" in options else device}
    assert_equal(models.quantize(model, "int8")(grid.split(images)), grid.split(expected), 0.1)


@pytest.mark.parametrize(
    "options", [{"overlap": 2}, {"memory": "saving", "recompute": True}, {"offload": True}], ids=str
)
@pytest.mark.slow
@on_gpus_and("4 CPUs", "simulated")
def test_logits_and_gradients(on_device, options):
    on_device(check_against_timm, options)


def check_a_later_vit_with_its_tokens_split(device):
    rows, cols = squarest(process_count())
    grid = Grid(rows, cols, device=device, transport="native", token_split=rows)
    for name in ("eva02", "dinov3", "one head"):
        assert_matches(grid, *variant_pair(grid, name, overlap=2), size=2)


@pytest.mark.slow
@on_gpus_and("4 CPUs", "simulated")
def test_later_vits_with_their_tokens_split(on_device):
    on_device(check_a_later_vit_with_its_tokens_split)


def train_on(device, output, settings):
    # Generating kernels for a CPU takes minutes, and tests/models/layers/test_compiling.py covers that.
    with torch.compiler.set_stance(force_backend="aot_eager" if device == "cpu" else None):
        train_in_two_goes(output, f"{settings} {as_settings(on_widest_grid(device))}")


@pytest.mark.parametrize(
    ("recipe", "settings", "share"),
    [
        (RECIPE, "train.tf32=false", 1e-3),
        (f"{RECIPE} optimizer.name=lamb optimizer.eps=1e-3", "train.precision=fp16 train.initial_scale=256", 0.05),
        (RECIPE, "parallel.offload=true", 0.01),
        (
            f"{RECIPE} optimizer.name=muon optimizer.lr=0.003 optimizer.eps=1e-3 model.patch_drop_rate=0.25",
            "train.tf32=false train.recompute=selective",
            0.02,
        ),
        (
            f"{RECIPE} model.lora.rank=2 model.rope_type=cat train.batch_size=1 "
            "data.max_train_samples=4 data.max_val_samples=2",
            "train.precision=bf16",
            0.1,
        ),
    ],
    ids=["fp32", "fp16 and LAMB", "offload", "Muon", "LoRA on one image"],
)
@pytest.mark.slow
@on_gpus_and("4 CPUs", "simulated")
def test_training_and_resuming_follow_one_cpu(on_device, tmp_path, recipe, settings, share):
    assert_follows_one_cpu(on_device, tmp_path, recipe, settings, share)


@pytest.mark.slow
@on_gpus_and("2 CPUs")
def test_compiled_training_in_bf16_follows_one_cpu(on_device, tmp_path):
    recipe = f"{RECIPE} data.max_train_samples=32 data.max_val_samples=16"
    assert_follows_one_cpu(on_device, tmp_path, recipe, "train.precision=bf16 train.compile=true", 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["", "train.compile=true"], ids=["eager", "compiled"])
@on_gpus_and()  # test_cuda_graph.py has those for the simulated GPU
def test_a_cuda_graph_follows_one_cpu(on_device, tmp_path, settings):
    assert_follows_one_cpu(on_device, tmp_path, RECIPE, f"train.precision=bf16 train.cuda_graph=true {settings}", 0.05)


def assert_follows_one_cpu(on_device, tmp_path, recipe, settings, share):
    on_device(train_on, tmp_path / "found", f"{recipe} {settings}")
    train(tmp_path / "expected", f"{recipe} parallel.device=cpu")
    assert losses(tmp_path / "found") == pytest.approx(losses(tmp_path / "expected"), abs=0.03)
    assert_same_progress(tmp_path / "found", tmp_path / "expected", f"{recipe} parallel.device=cpu", share)


@without_pictures()
def each_task_on(device, folder, more):
    for task in TASKS:
        given = overrides(task, folder / task) | {"data.train": samples(task, 16, 0), "data.val": samples(task, 8, 1)}
        with torch.compiler.set_stance(force_backend="aot_eager" if device == "cpu" else None):
            engine.train("quickstart.yaml", given | on_widest_grid(device) | {"train.epochs": 1} | more)


@pytest.mark.slow
@on_gpus_and("2 CPUs")
def test_each_task_compiled_follows_one_cpu(on_device, tmp_path):
    on_device(each_task_on, tmp_path / "found", {"train.compile": True})
    each_task_on("cpu", tmp_path / "expected", {})
    for task in TASKS:
        found, expected = (metrics(tmp_path / name / task)[-1] for name in ("found", "expected"))
        assert (found["loss"], found["val_loss"]) == pytest.approx((expected["loss"], expected["val_loss"]), rel=2e-3)


@contextmanager
def waiting_refused():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def steps_without_waiting(device, output, settings, task=None):
    """Steps 2 to 4, with their readings and votes. The loader is left out: it works on the host."""
    given = {} if task is None else task_settings(task, train=40) | {"model": {"img_size": 12}}
    experiment = prepared(output, f"{settings} {as_settings(on_widest_grid(device))}", **given)
    between, watched = experiment.batches.between, []

    def watching(first, last):
        for one in between(first, last):
            if one.step in (2, 3, 4):
                watched.append(one.step)
            with waiting_refused() if one.step in watched else nullcontext():
                yield one

    experiment.batches.between = watching
    run_to_end(experiment)
    return watched


@pytest.mark.parametrize(
    "settings",
    ["optimizer.name=adamw train.precision=fp16", "optimizer.name=lamb", "train.batch_size=1 model.rope_type=cat"],
)
@on_gpus_and("simulated")
def test_no_step_waits_for_the_device(on_device, tmp_path, settings):
    assert on_device(steps_without_waiting, tmp_path, f"{RECIPE} {settings} train.max_steps=5")[0] == [2, 3, 4]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
@on_gpus_and()  # test_simulated_jobs.py does this on the simulated GPU
def test_no_task_waits_for_the_device(on_device, tmp_path, task):
    weighted = "" if task in ("regression", "mae") else "task.class_weights=balanced"
    assert on_device(steps_without_waiting, tmp_path, f"{weighted} train.max_steps=5", task)[0] == [2, 3, 4]
