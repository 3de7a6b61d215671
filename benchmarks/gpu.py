"""Everything to run first on a GPU, as one report: python -m benchmarks.gpu

It needs one GPU and no network, and stops within 8 minutes. With more GPUs it adds 1 x n and the squarest grid.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from tests.support.processes import on_ranks, simulate_peers
from vit2d.models.parallel import World, squarest

from . import contenders
from .contenders import Contender, Workload
from .measuring import matmul_rate, trainers_step
from .report import markdown

ROOT = Path(__file__).parents[1]
SECONDS, SECONDS_FOR_TESTS = 450, 180
_WARM_STEPS, _TIMED_STEPS = 3, 20
_TESTS = {
    "One GPU": "not NCCL and not compiled",
    "One GPU, compiled": "not NCCL and compiled",
    "Four ranks with NCCL": "NCCL and not compiled",
    "Four ranks with NCCL, compiled": "NCCL and compiled",
}
_OPTIONS = {
    "CUDA graph": "train.cuda_graph=true",
    "selective recomputation": "train.recompute=selective",
    "full recomputation": "train.recompute=true",
    "Muon": "optimizer.name=muon",
}
TINY = {"embed_dim": 16, "num_heads": 2, "depth": 2, "img_size": 32, "num_classes": 10}


@dataclass(frozen=True)
class Entry:
    name: str
    workload: Workload
    build: Callable[[], Contender] | str  # or the settings for train.py's own step
    against: str | None = None  # the entry whose speed this one is compared with
    processes: int = 1
    simulated: int = 0  # the size of the job, if this is one of its ranks on the fake group


@dataclass(frozen=True)
class Reading:
    seconds: float
    host_seconds: float
    memory: int
    loss: float


def entries(device: str, devices: int, base: Workload, large: Workload) -> list[Entry]:
    """The most telling first, in case time runs out."""

    def ours(workload: Workload, rows: int, cols: int, compiled: bool) -> Callable[[], Contender]:
        return partial(contenders.vit2d, workload, rows, cols, transport="native", device=device, compile=compiled)

    found = []
    for compiled, mode in ((False, "eager"), (True, "compiled")):
        for workload in (base, large):
            timm = f"{workload.title}, timm, {mode}"
            found.append(Entry(timm, workload, partial(contenders.timm_alone, workload, device, compiled)))
            found.append(Entry(f"{workload.title}, vit2d, {mode}", workload, ours(workload, 1, 1, compiled), timm))
        # Each device does as much arithmetic as it does alone.
        timm, shared = f"{base.title}, timm, {mode}", replace(base, batch=4 * base.batch)
        name = f"{base.title}, one rank of 2x2, {mode}"
        found.append(Entry(name, shared, ours(shared, 2, 2, compiled), timm, simulated=4))
        if not compiled:
            for option, settings in _OPTIONS.items():
                if device == "cuda" or "cuda_graph" not in settings:
                    found.append(Entry(f"{base.title}, train.py, {option}", base, settings, timm))
        shared = replace(base, batch=devices * base.batch)
        for rows, cols in dict.fromkeys([(1, devices), squarest(devices)] if devices > 1 else []):
            name = f"{base.title}, vit2d {rows}x{cols}, {mode}"
            found.append(Entry(name, shared, ours(shared, rows, cols, compiled), timm, processes=devices))
    return found


def read(entry: Entry, device: str) -> Reading:
    with ExitStack() as stack:
        return _read(stack, entry, device)


def _read(stack: ExitStack, entry: Entry, device: str) -> Reading:
    if entry.simulated:
        simulate_peers(entry.simulated)
    world, on_gpu = World(device), device == "cuda"
    torch.backends.cuda.matmul.allow_tf32 = True
    timed_steps = _TIMED_STEPS if on_gpu else 1
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    if isinstance(entry.build, str):
        step = trainers_step(stack, entry.workload, entry.build)
    else:
        step = contenders.training_step(entry.build(), *(part.to(world.device) for part in entry.workload.samples()))
    # The tiny form traces the graphs and generates no kernels.
    with nullcontext() if on_gpu else torch.compiler.set_stance(force_backend="aot_eager"):
        loss = [step().item() for _ in range(_WARM_STEPS)][-1]
        wait()
        start = time.perf_counter()
        step()
        host_seconds = time.perf_counter() - start  # from an empty queue, which cannot hold the host back
        wait()
        start = time.perf_counter()
        for _ in range(timed_steps):
            step()
        wait()
    seconds = (time.perf_counter() - start) / timed_steps
    return Reading(seconds, host_seconds, torch.cuda.max_memory_allocated() if on_gpu else 0, loss)


def run_tests() -> tuple[bool, str]:
    """Runs the CUDA tests in four processes side by side, since they mostly wait for the compiler or for each other."""
    with ThreadPoolExecutor(len(_TESTS)) as pool:
        results = list(pool.map(_run_pytest, _TESTS.values()))
    lines = [f"- {title}: {text}" for title, (_, text) in zip(_TESTS, results, strict=True)]
    return all(passed for passed, _ in results), "\n".join(lines)


def _run_pytest(selection: str) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-k", selection, "tests/gpu"]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS_FOR_TESTS)
    except subprocess.TimeoutExpired:
        return False, f"not finished within {SECONDS_FOR_TESTS} s"
    lines = done.stdout.strip().splitlines() or done.stderr.strip().splitlines()
    return done.returncode == 0, "\n".join(lines[-1:] if done.returncode == 0 else lines[-60:])


def measure(found: list[Entry], device: str, rate: float, deadline: float) -> tuple[str, list[str]]:
    """The table, and what went wrong. One entry's failure does not cost the others."""
    rows = [["", "Batch", "Images/s a device", "Against timm", "Utilisation", "Step ms", "Host ms", "Peak GB"]]
    readings: dict[str, tuple[float, Reading]] = {}
    problems = []
    for entry in found:
        if time.monotonic() > deadline:
            problems.append(f"{entry.name}: no time was left")
            continue
        try:
            reading = on_ranks(entry.processes, read, entry, device, timeout=deadline - time.monotonic())[0]
        except RuntimeError as error:
            problems.append(f"{entry.name}: {error}")
            continue
        speed = entry.workload.batch / reading.seconds / (entry.simulated or entry.processes)
        readings[entry.name], ratio = (speed, reading), "-"
        if entry.against in readings:
            peers_speed, peer = readings[entry.against]
            ratio = f"{speed / peers_speed:.2f}"
            is_comparable = entry.processes == 1 and not entry.simulated and entry.build != _OPTIONS["Muon"]
            if is_comparable and not abs(reading.loss - peer.loss) < 0.05:
                problems.append(f"{entry.name}: its loss is {reading.loss:.4f}, and timm's {peer.loss:.4f}")
        used = speed * entry.workload.architecture.training_flops / rate
        times = (f"{1e3 * seconds:.1f}" for seconds in (reading.seconds, reading.host_seconds))
        memory = f"{reading.memory / 1e9:.1f}" if reading.memory else "-"
        rows.append([entry.name, str(entry.workload.batch), f"{speed:,.0f}", ratio, f"{used:.0%}", *times, memory])
    return markdown(rows), problems


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peak-tflops", type=float, help="a GPU's rated bf16 peak (default: its measured best)")
    parser.add_argument("--tiny", action="store_true", help="tiny models on two CPU ranks, to check this program")
    options = parser.parse_args()
    deadline = started + SECONDS
    if options.tiny:
        device, devices, name, batch = "cpu", 2, "CPU rank", 4
    elif torch.cuda.is_available():
        device, devices, name = "cuda", torch.cuda.device_count(), torch.cuda.get_device_name()
        batch = min(128, 16 * max(1, torch.cuda.get_device_properties(0).total_memory // 2**30 // 8))
    else:
        raise SystemExit("error: there is no GPU. --tiny checks this program without one.")
    sizes = TINY if options.tiny else {}
    base = Workload("ViT-B/16", "vit_base_2d_patch16_224", batch, sizes, precision="bf16")
    large = Workload("ViT-L/16", "vit_large_2d_patch16_224", batch // 2, sizes, precision="bf16")

    print(f"# vit2d on {devices} x {name}, torch {torch.__version__}\n\n## CUDA tests\n", flush=True)
    passed, summary = run_tests()
    print(summary, flush=True)
    rate = 1e12 * (options.peak_tflops or 0) or on_ranks(1, matmul_rate, "fp32" if options.tiny else "bf16")[0]
    table, problems = measure(entries(device, devices, base, large), device, rate, deadline)
    print(f"\n## Training steps in bf16\n\n{table}\n")
    print(f"Utilisation is of {rate / 1e12:.3g} TFLOP/s. One rank of 2x2 has simulated peers, and sends nothing.")
    if problems:
        print("\n## Problems\n\n" + "\n\n".join(problems))
    return 0 if passed and not problems else 1


if __name__ == "__main__":
    sys.exit(main())
