"""Whole runs on the simulated GPU. Each fails if two streams race, also where a test does not say so."""

import json
import re
import threading
import time
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from tests.support.dense import VOLUME_MODEL, write_scenes, write_volumes
from tests.support.fake_cuda import compare_nccl_logs
from tests.support.fake_cuda.device import Device
from tests.support.runs import losses, metrics, prepared, run_to_end, train, train_in_two_goes
from tests.support.tasks import DINO, TASKS
from tests.support.tasks import settings as task_settings
from vit2d.engine import Predictor
from vit2d.engine.training.hangs import HangWatch
from vit2d.models import Grid, create_model
from vit2d.models.parallel import World
from vit2d.models.parallel.torch_internals import nccl_flight_record
from vit2d.models.preprocessing import Preprocessing

RECIPE = "model.drop_path_rate=0.2 train.ema_decay=0.9 model.embed_dim=24"  # heads of width 8 get the fused kernels
SHORT = f"{RECIPE} train.epochs=1"


def task_in_two_goes(output, task, settings):
    given = task_settings(task, train=32, val=8) | {"model": {"img_size": 12}}
    train(output, f"{SHORT} {settings} train.max_steps=2", **given)
    return train(output, f"{SHORT} {settings}", **given).experiment.task_model.grid.device.type


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_each_task_stops_and_resumes_in_bf16(simulator, tmp_path, task):
    assert simulator(task_in_two_goes, tmp_path / "gpu", task, "train.precision=bf16") == "cuda"
    task_in_two_goes(tmp_path / "cpu", task, "")
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=0.02)
    assert losses(tmp_path / "gpu") != losses(tmp_path / "cpu")
    assert metrics(tmp_path / "gpu")[-1]["val_loss"] == pytest.approx(
        metrics(tmp_path / "cpu")[-1]["val_loss"], abs=0.02
    )


@pytest.mark.slow
def test_lora_over_int8_stops_and_resumes(simulator, tmp_path):
    train(tmp_path / "base", f"{RECIPE} train.max_steps=1")
    settings = f"{SHORT} model.weights={tmp_path}/base/model.safetensors model.lora.rank=2 model.quantization=int8"
    simulator(train_in_two_goes, tmp_path / "gpu", f"{settings} train.precision=bf16")
    train(tmp_path / "cpu", settings)
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=0.02)


def waits_in_steady_steps(output, settings, task=None, given=None):
    """Runs five steps and validates. Returns where the host waited in steps 3 and 4, with their loading and logging."""
    given = given or ({} if task is None else task_settings(task, train=40, val=8) | {"model": {"img_size": 12}})
    experiment = prepared(output, f"{SHORT} train.precision=bf16 train.log_every=4 {settings}", **given)
    between = experiment.batches.between
    found = {}

    def watching(first, last):
        batches = between(first, last)
        for step in range(first, last + 1):
            with Device().counting_waits() if step in (3, 4) else nullcontext() as waits:
                yield next(batches)
            if waits is not None:
                found[step] = dict(waits)

    experiment.batches.between = watching
    run_to_end(experiment)
    return found


MIXED = "augment.mixup=0.5 augment.random_erasing=0.5 augment.auto_augment=rand-m9-n6-p1"
JOBS = {
    "2x2 in parts, fp16": f"{MIXED} parallel.grid=2x2 parallel.overlap=2 train.precision=fp16 optimizer.name=adamw",
    "replicas, saving, LAMB": "parallel.grid=2x1 parallel.memory=saving train.accumulation=2 optimizer.name=lamb",
    "token split": "parallel.grid=2x2 parallel.token_split=2 model.rope_type=cat train.recompute=true",
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.core
def test_ranks_issue_nccl_calls_in_one_order_and_never_wait(simulator, tmp_path, job):
    """The last step has one sample, so some ranks have none. Two ranks look for races, which takes twice as long."""
    for rank in range(4):
        place = {"world": 4, "rank": rank, "log": tmp_path, "values": rank in (0, 3)}
        assert simulator(waits_in_steady_steps, tmp_path / str(rank), JOBS[job], **place) == {3: {}, 4: {}}
    assert compare_nccl_logs(tmp_path) > 100


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_no_task_makes_the_host_wait(simulator, tmp_path, task):
    weighted = "" if task in ("regression", "mae") else "task.class_weights=balanced"
    assert simulator(waits_in_steady_steps, tmp_path, weighted, task, world=4) == {3: {}, 4: {}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "parallel.grid=2x2 train.accumulation=2 task.centring=sinkhorn",
        "parallel.grid=2x2 parallel.token_split=2 parallel.memory=saving model.lora.rank=2",
    ],
)
def test_dino_never_makes_the_host_wait(simulator, tmp_path, settings):
    settings = f"{DINO} {settings} train.ema_decay=null task.knn_samples=0"
    assert simulator(waits_in_steady_steps, tmp_path, settings, world=4) == {3: {}, 4: {}}


@pytest.mark.slow
def test_distill_never_makes_the_host_wait(simulator, tmp_path):
    train(tmp_path / "teacher", f"{RECIPE} train.max_steps=1 model.img_size=12")
    settings = f"task.name=distill task.teacher={tmp_path}/teacher task.knn_samples=0 parallel.grid=2x2"
    assert simulator(waits_in_steady_steps, tmp_path / "run", settings, world=4) == {3: {}, 4: {}}


def dense_job(root, kind):
    """Returns the sections for DPT on scenes of numbers or on volumes, with at least five steps."""
    if kind == "scenes":
        write_scenes(root, [(60, 100), (7, 14)], numbers=True)
    else:
        write_volumes(root, [(48, 16, 15), (12, 8, 6), (5, 14, 9)], [(1, 1, 2), (1, 1, 1), (1.5, 1, 1)])
    return {
        "task": {"name": "pixel_regression" if kind == "scenes" else "segmentation", "decoder": "dpt"},
        "model": {"img_size": 12} | (VOLUME_MODEL if kind == "volumes" else {}),
        "data": {"source": "masks", "root": root, "val": None},
        "train": {"label_smoothing": 0, "max_steps": 5},
    }


def train_and_predict(output, given, settings):
    train(output, f"{SHORT} model.depth=4 {settings}", **given)
    return Predictor(output)(given["data"]["root"] / "val/images")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scenes", "volumes"])
def test_dpt_and_blending_equal_the_cpus_and_training_never_waits(simulator, tmp_path, kind):
    given = dense_job(tmp_path / "data", kind)
    on_gpu = simulator(train_and_predict, tmp_path / "gpu", given, "train.precision=bf16")
    on_cpu = train_and_predict(tmp_path / "cpu", given, "")
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=0.02)
    scores = [metrics(tmp_path / name)[-1]["val_loss"] for name in ("gpu", "cpu")]
    assert scores[0] == pytest.approx(scores[1], abs=0.02)
    key = "values" if kind == "scenes" else "mask"
    assert np.isclose(on_gpu[0][key], on_cpu[0][key], rtol=0.02).mean() > 0.9
    settings = "model.depth=4 parallel.grid=2x2 parallel.token_split=2"
    assert simulator(waits_in_steady_steps, tmp_path / "split", settings, None, given, world=4) == {3: {}, 4: {}}


def stop_and_resume(output):
    settings = f"{SHORT} parallel.grid=2x2 parallel.token_split=2 train.precision=bf16"
    train(output, f"{settings} train.max_steps=2")
    run = train(output, f"{settings} train.max_steps=3")
    return torch.distributed.get_backend(), str(run.experiment.task_model.grid.device)


@pytest.mark.slow
@pytest.mark.core
def test_four_ranks_join_over_gloo_and_nccl_save_and_resume(simulator, tmp_path):
    found = simulator(stop_and_resume, tmp_path / "run", world=4, real_hosts=True, values=False, log=tmp_path)
    assert found == ("cpu:gloo,cuda:nccl", "cuda:0")
    assert "Resumed after step 2" in (tmp_path / "run/train.log").read_text()
    assert len(list(tmp_path.glob("run/checkpoints/step-00000003/*.distcp"))) == 4
    assert compare_nccl_logs(tmp_path) > 100


def swap_after_a_pass(output):
    run = train(output, f"{RECIPE} parallel.offload=true train.max_steps=1")
    with torch.no_grad():
        run.experiment.task_model.model(torch.zeros(1, 3, 8, 8, device="cuda"))
    with run.optimization.average.in_place_of_weights():
        pass


def test_offloaded_weights_are_swapped_only_once_the_gpu_has_them(simulator, tmp_path):
    simulator(swap_after_a_pass, tmp_path)


def compile_a_block():
    grid = Grid(2, 2)
    sizes = {"embed_dim": 32, "num_heads": 2, "depth": 2, "drop_path_rate": 0.1, "global_pool": "avg"}
    model = create_model("vit_micro_2d_patch4_8", grid=grid, compile="auto", precision="bf16", **sizes)
    x = torch.ones(4, 3, 8, 8, device=grid.device)
    with torch._inductor.config.patch({"triton.autotune_pointwise": False}), warnings.catch_warnings():
        warnings.filterwarnings("error", "TRITON_")
        _, programs = run_and_get_code(lambda: model(x).sum().backward())
    return programs, dict(counters["graph_break"]), counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.core
def test_a_block_compiles_to_triton_whole(simulator):
    programs, breaks, graphs = simulator(compile_a_block, values=False, world=4)
    assert (breaks, graphs, len(programs)) == ({}, 1, 2)
    for program in programs:  # forward and backward
        assert "@triton.jit" in program
        assert "all_gather_into_tensor" in program
        assert "reduce_scatter_tensor" in program
        assert "cpp_fused" not in program


def products_of_a_compiled_backward_pass():
    model = create_model("vit_tiny_2d_patch16_224", depth=1, compile=True, precision="bf16", recompute="selective")
    x = torch.ones(4, 197, 192, device="cuda", requires_grad=True)
    _, programs = run_and_get_code(lambda: model.blocks[0](x).sum().backward())
    return len(re.findall(r"extern_kernels\.(add)?mm\(", programs[1]))


@pytest.mark.slow
def test_compiled_selective_recomputation_repeats_no_product(simulator):
    assert simulator(products_of_a_compiled_backward_pass, values=False, triton=False) == 4 * 2


def peaks_under(drop_path):
    sizes = {"depth": 8, "drop_path_rate": drop_path, "drop_path_uniform": True, "global_pool": "avg"}
    model = create_model("vit_tiny_2d_patch16_224", precision="bf16", **sizes)
    images = torch.empty(512, 3, 224, 224, device="cuda")
    for _ in range(10):
        model(images).sum().backward()
    return torch.cuda.max_memory_allocated() - images.nbytes, torch.cuda.max_memory_reserved() - images.nbytes


@pytest.mark.core
def test_dropped_samples_keep_no_memory_and_changing_sizes_do_not_fragment(simulator):
    whole, _ = simulator(peaks_under, 0.0, values=False)
    allocated, reserved = simulator(peaks_under, 0.6, values=False)
    assert allocated < 0.53 * whole  # attention rounds its 40% of the samples up to 50%
    assert reserved < 1.1 * allocated


@pytest.mark.core
def test_an_old_driver_is_refused_with_the_wheel_to_install(simulator, tmp_path):
    with pytest.raises(RuntimeError, match=r"InputError: .*supports CUDA 12\.4.*install torch==.*\+cu126"):
        simulator(train, tmp_path, driver=12040)
    assert not list(tmp_path.iterdir())
    assert simulator(device_of, "cpu", driver=12040) == "cpu"


def device_of(wanted):
    return World(wanted).device.type


def preprocess(device):
    image = torch.arange(3 * 20 * 30).view(3, 20, 30).to(device, torch.uint8)
    inputs = Preprocessing(border=True).apply(image / 255, (8, 8))
    assert inputs.device.type == device
    return inputs.cpu()


def test_preprocessing_takes_a_cuda_tensor(simulator):
    torch.testing.assert_close(simulator(preprocess, "cuda"), preprocess("cpu"))


def flight_record():
    torch.distributed.all_reduce(torch.ones(7, device="cuda"))
    return json.loads(nccl_flight_record())


@pytest.mark.core
def test_the_flight_record_has_the_latest_collective(simulator):
    assert simulator(flight_record, world=2)["entries"][-1]["input_sizes"] == [[7]]


def report_of_a_stall_in_the_backward_pass(folder, waits_for_peers):
    """The stall is in autograd's own thread, while the main one is inside `backward` either way."""
    report = folder / "rank-0.txt"
    code = "while not report.exists() or 'for others' not in report.read_text():\n    sleep(0.5)"
    stall = compile(code, "models/parallel/collectives.py" if waits_for_peers else "my_task.py", "exec")
    threads = []

    def hook(gradient):
        threads.append(threading.get_ident())
        exec(stall, {"report": report, "sleep": time.sleep})

    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(hook)
    with patch("vit2d.engine.training.hangs._DIAGNOSE_AFTER", 100):
        HangWatch(World(timeout=0.8), folder)
        (2 * x).sum().backward()
    assert threads != [threading.get_ident()]
    return report.read_text().splitlines()[-1]


@pytest.mark.parametrize(("waits_for_peers", "state"), [(True, "is waiting"), (False, "is not waiting")])
def test_a_hang_report_looks_at_autograds_thread(simulator, tmp_path, waits_for_peers, state):
    assert state in simulator(report_of_a_stall_in_the_backward_pass, tmp_path, waits_for_peers, values=False)


def row_collectives_of_a_step():
    model = create_model("vit_base_2d_patch16_224", grid=Grid(2, 2), precision="bf16")
    model(torch.empty(2, 3, 224, 224, device="cuda")).sum().backward()


def test_vit_b_on_2x2_gathers_its_weights_in_four_calls(simulator, tmp_path):
    """Four blocks at a time, and the other layers: FSDP2 costs the host the same for a call of any size."""
    simulator(row_collectives_of_a_step, world=4, values=False, log=tmp_path)
    calls = [line.split()[:2] for line in (tmp_path / "nccl-0.log").read_text().splitlines() if ":0,2 " in line]
    assert [name for _, name in calls] == ["all_gather"] * 4 + ["reduce_scatter"] * 4
