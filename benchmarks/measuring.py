"""What one rank measures: time, bytes, collective calls and memory."""

import ctypes
import gc
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import TensorDataset

from tests.support.counting import collective_calls, traced
from tests.support.network import bytes_sent
from tests.support.runs import run_to_end
from vit2d.engine.config import load_config
from vit2d.engine.data.loader import Batch
from vit2d.engine.monitoring import RunLog
from vit2d.engine.training.metrics import MetricsBuffer
from vit2d.engine.training.setup import Experiment, opened_run, prepare
from vit2d.engine.training.trainer import Trainer
from vit2d.models.parallel import PRECISIONS, World, process_count, squarest
from vit2d.models.parallel.cpu import tune_for_cpu
from vit2d.models.parallel.cpu.products import linear

from .contenders import RATE, Contender, Workload, training_step

_PATIENCE = 7200  # seconds that a rank may wait for its next turn


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    """What glibc has handed out and not got back, from its arenas and as separate mappings."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    counters = read().counters
    return counters[4] + counters[7]


def resident_bytes() -> int:
    """With the pages of mapped files."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def sampling_peak(read: Callable[[], int]) -> Iterator[list[int]]:
    """Yields a list whose one entry is the highest reading so far."""
    peak, done = [read()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            peak[0] = max(peak[0], read())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def timed(world: World, work: Callable[[], Any]) -> float:
    """Seconds until the slowest rank is done."""
    _meet(world)
    start = time.perf_counter()
    work()
    _meet(world)
    return time.perf_counter() - start


@dataclass(frozen=True)
class Turns:
    """A contender's ranks stay alive, and take one step whenever the driver asks."""

    requests: Any  # queues shared with the driver
    answers: Any

    def take(self, world: World, losses: list[Tensor]) -> Iterator[None]:
        """Yields once for each step to be taken, and reports every rank's measurements of it."""
        on_gpu, interface = world.device.type == "cuda", os.environ["GLOO_SOCKET_IFNAME"]
        while (request := world.on_first_rank(self.requests.get)) != "stop":
            result: dict[str, Any] = {}
            with _counting(result, on_gpu) if request == "count" else nullcontext():
                _meet(world)
                sent, start = bytes_sent(interface), time.perf_counter()
                yield
                _meet(world)
                result["seconds"] = time.perf_counter() - start
            sharers = world.size if interface == "lo" else 1
            result["bytes"] = None if on_gpu else (bytes_sent(interface) - sent) / sharers
            result["loss"] = losses.pop().item()
            results = world.collect(result)
            if world.rank == 0:
                self.answers.put(results)


def bare_loop(workload: Workload, build: Callable[[], Contender], turns: Turns) -> None:
    tune_for_cpu()  # vit2d does this by itself, and the peers get it too
    torch.backends.cuda.matmul.allow_tf32 = True
    contender = build()
    world = World(timeout=_PATIENCE)
    images, labels = (tensor.to(world.device) for tensor in workload.samples())
    step = training_step(contender, images, labels)
    losses: list[Tensor] = []
    for _ in turns.take(world, losses):
        losses.append(step())


def experiment_for(workload: Workload, folder: str, *settings: str) -> Experiment:
    """train.py's job, with the others' weights and optimizer, on samples that are ready in memory."""
    images, labels = workload.samples()
    classes = [str(label) for label in range(workload.architecture.num_classes)]
    data = {"source": "custom", "train": TensorDataset(images, labels), "val_fraction": 0, "classes": classes}
    save_file(workload.timm_model().state_dict(), f"{folder}/start.safetensors")
    given = {
        "model": workload.settings["model"] | {"weights": f"{folder}/start.safetensors"},
        "recipe": "none",
        "data": data | {"mean": 0.5, "std": 0.5},
        "train": workload.settings["train"] | {"max_steps": 400},
        "optimizer": {"lr": RATE, "weight_decay": 0.01, "decay_everything": True},
        "schedule": {"name": "constant"},
        "parallel": {"grid": "x".join(map(str, squarest(process_count())))},
        "output": f"{folder}/run",
    }
    return prepare(load_config(None, settings, given))


def trainers_step(stack: ExitStack, workload: Workload, settings: str) -> Callable[[], Tensor]:
    """train.py's step on a batch that is on the device, with its bookkeeping."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    experiment = experiment_for(workload, folder, "data.workers=0", *settings.split())
    run = stack.enter_context(opened_run(experiment, stack.enter_context(RunLog())))
    trainer = Trainer(run)
    if trainer._graph is not None:
        stack.callback(trainer._graph.close)
    batch = next(experiment.batches.between(1, 1))
    numbers = count(1)

    def step() -> Tensor:
        number = next(numbers)
        trainer._train_step(replace(batch, step=number), experiment.cadence.at(number))
        return run.metrics._latest_losses["loss"]

    return step


def trainer_loop(workload: Workload, turns: Turns) -> None:
    """train.py's own loop."""
    with tempfile.TemporaryDirectory() as output, open(os.devnull, "w") as nowhere:
        experiment = experiment_for(workload, output)
        losses: list[Tensor] = []
        between, steps = experiment.batches.between, turns.take(World(timeout=_PATIENCE), losses)
        add = MetricsBuffer.add

        def keeping_loss(metrics: MetricsBuffer, batch: Batch, terms: dict[str, Tensor], norm: Tensor) -> None:
            losses.append(terms["loss"] * experiment.task_model.grid.batch_axis.size)
            add(metrics, batch, terms, norm)

        def in_turn(first: int, last: int) -> Iterator[Batch]:
            return (batch for _, batch in zip(steps, between(first, last), strict=False))

        with (
            patch.object(MetricsBuffer, "add", keeping_loss),
            patch.object(experiment.batches, "between", in_turn),
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            run_to_end(experiment)


@contextmanager
def _counting(result: dict[str, Any], on_gpu: bool) -> Iterator[None]:
    """Peak tensor memory and collective calls. It slows the step, which is therefore not one of the timed ones."""
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    held = live_tensor_bytes()
    with traced() as trace:
        before = heap_bytes()
        with sampling_peak(heap_bytes) as peak:
            yield
    result["memory"] = torch.cuda.max_memory_allocated() if on_gpu else held + peak[0] - before
    result["calls"] = max(0, collective_calls(trace) - 2)  # the two meetings


def _meet(world: World) -> None:
    if world.device.type == "cuda":
        torch.cuda.synchronize()
    world.barrier()


def matmul_rate(precision: str) -> float:
    """FLOP/s of all ranks multiplying large matrices at once: the best of several tries, with either kernel."""
    world = World()
    torch.backends.cuda.matmul.allow_tf32 = True
    side, repeats = (8192, 20) if world.device.type == "cuda" else (1536, 4)
    matrix = torch.randn(side, side, device=world.device, dtype=PRECISIONS[precision])
    seconds = min(
        timed(world, partial(_repeat, multiply, matrix, repeats)) for multiply in (F.linear, linear) for _ in range(4)
    )
    return world.size * repeats * 2 * side**3 / seconds


def _repeat(multiply: Callable[[Tensor, Tensor], Tensor], matrix: Tensor, repeats: int) -> None:
    for _ in range(repeats):
        multiply(matrix, matrix)


def live_tensor_bytes() -> int:
    """Bytes in all live tensors. The heap alone would also count imported code."""
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
