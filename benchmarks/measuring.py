"""What one rank measures: time, bytes, collective calls and memory."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from vit2d.models.parallel.sharding import PRECISIONS
from vit2d.models.parallel.world import World

from .contenders import Contender, Workload
from .network import bytes_sent


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    """What glibc has handed out and not got back, from its arenas and as separate mappings."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    counters = read().counters
    return counters[4] + counters[7]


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
    world.barrier()
    start = time.perf_counter()
    work()
    if world.device.type == "cuda":
        torch.cuda.synchronize()
    world.barrier()
    return time.perf_counter() - start


def run_steps(workload: Workload, build: Callable[[], Contender], steps: int, count: bool) -> dict[str, Any]:
    """One warm-up step, then `steps` timed ones. With `count`, one more under the profiler and the memory sampler."""
    contender = build()
    world = World()
    on_gpu = world.device.type == "cuda"
    torch.backends.cuda.matmul.allow_tf32 = True
    images, labels = (tensor.to(world.device) for tensor in workload.samples())
    by_mesh: dict[Any, list[torch.Tensor]] = {}  # a fused step cannot mix meshes, and TP + FSDP2 has two
    for parameter in contender.model.parameters():
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], lr=1e-4, fused=True)
    losses = []

    def step() -> None:
        loss = contender.loss(images, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    step()
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    world.barrier()
    sent = bytes_sent(interface)
    result: dict[str, Any] = {"seconds": [timed(world, step) for _ in range(steps)]}
    sharers = world.size if interface == "lo" else 1
    result["bytes"] = None if on_gpu else (bytes_sent(interface) - sent) / steps / sharers
    result["losses"] = [loss.item() for loss in losses]
    if count:
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        held, before = _tensor_bytes(), heap_bytes()
        with profile(activities=[ProfilerActivity.CPU]) as trace, sampling_peak(heap_bytes) as peak:
            step()
        result["memory"] = torch.cuda.max_memory_allocated() if on_gpu else held + peak[0] - before
        names = [event.name for event in trace.events()]
        collectives = [
            name for name in names if name.startswith("c10d::") and name not in ("c10d::send", "c10d::recv_")
        ]
        result["calls"] = len(collectives) + names.count("vit2d::exchange")
    return result


def matmul_rate(precision: str) -> float:
    """FLOP/s of all ranks multiplying large matrices at once: the best of several tries."""
    world = World()
    torch.backends.cuda.matmul.allow_tf32 = True
    side, repeats = (8192, 20) if world.device.type == "cuda" else (1536, 4)
    matrix = torch.randn(side, side, device=world.device, dtype=PRECISIONS[precision])
    seconds = min(timed(world, lambda: [matrix @ matrix for _ in range(repeats)]) for _ in range(5))
    return world.size * repeats * 2 * side**3 / seconds


def _tensor_bytes() -> int:
    """Bytes in all live tensors. The heap alone would also count imported code."""
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
