"""Step time, traffic and memory against the peers: python -m benchmarks.speed

vit2d's default stays alive throughout. The others join it as memory allows, and all take single steps in turn, so that
each ratio compares steps made seconds apart. Results go to a JSON file; `python -m benchmarks.report` presents them.
"""

import argparse
import json
import math
import multiprocessing
import platform
import queue
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tests.support.network import can_make_namespaces, cluster
from tests.support.processes import COLOSSALAI_FOLDER, Host, on_ranks
from vit2d.models.parallel import grids_for, squarest
from vit2d.models.parallel.cpu.products import onednn_is_faster

from . import contenders, report, ulysses
from .contenders import Workload
from .measuring import Turns, bare_loop, matmul_rate, trainer_loop

Loop = Callable[[Turns], None]
WORKLOADS = {
    "A": Workload("vit_tiny_2d_patch4_32, batch 64", "vit_tiny_2d_patch4_32", 64, {"num_classes": 10}),
    "B": Workload("ViT-B/16 at 224, batch 8", "vit_base_2d_patch16_224", 8, together=1),
    "C": Workload("B with 4 blocks, on 200 Mbit/s links", "vit_base_2d_patch16_224", 8, {"depth": 4}, megabits=200),
    # Without a class token, since DeepSpeed needs a number of tokens that the ranks divide.
    "D": Workload(
        "one image of 1,024 pixels, on those links",
        "vit_base_2d_patch16_224",
        1,
        {"img_size": 1024, "embed_dim": 256, "depth": 4, "num_heads": 8, "num_classes": 10}
        | {"class_token": False, "global_pool": "avg"},
        megabits=200,
        together=8,
    ),
}
_SHORT = {"A": ["ColossalAI", "DDP", "timm"], "B": ["ColossalAI", "timm"], "C": ["ColossalAI", "vit2d 1x4"]}
_SHORT["D"] = ["PyTorch", "DeepSpeed", "2x2, unsplit"]


class Entrant:
    """One contender's running ranks."""

    def __init__(self, name: str, loop: Loop, processes: int, hosts: Sequence[Host], manager: Any) -> None:
        self.name, self._turns = name, Turns(manager.Queue(), manager.Queue())
        self.record: dict[str, Any] = {"seconds": [], "ratios": [], "losses": []}
        self._job = ThreadPoolExecutor(1).submit(
            on_ranks, processes, loop, self._turns, hosts=hosts, with_colossalai="Colossal" in name, timeout=7200
        )

    def step(self, request: str) -> float:
        """`request` is warm, time or count."""
        self._turns.requests.put(request)
        while True:
            try:
                ranks = self._turns.answers.get(timeout=1)
                break
            except queue.Empty:
                if self._job.done():
                    self._job.result()
        self.record["losses"].append(statistics.fmean(rank["loss"] for rank in ranks))
        if request == "time":
            self.record["seconds"].append(ranks[0]["seconds"])
            self.record["bytes"] = ranks[0]["bytes"] and [rank["bytes"] for rank in ranks]
        elif request == "count":
            self.record |= {"memory": max(rank["memory"] for rank in ranks), "calls": ranks[0]["calls"]}
        return ranks[0]["seconds"]

    def __enter__(self) -> "Entrant":
        return self

    def __exit__(self, *_: object) -> None:
        self._turns.requests.put("stop")
        self._job.result()


def line_up(workload: Workload, processes: int) -> dict[str, Loop]:
    """Everyone who can run on this many processes, vit2d's default first and its other grids last."""
    rows, cols = squarest(processes)
    ours, whole_heads = f"vit2d {rows}x{cols}", workload.architecture.num_heads % cols == 0

    def loop(build: Callable[..., contenders.Contender], *args: Any, **kwargs: Any) -> Loop:
        return partial(bare_loop, workload, partial(build, workload, *args, **kwargs))

    if workload.batch == 1:
        return _for_one_image(processes, loop)
    entries = {ours: loop(contenders.vit2d, rows, cols), "DDP" if processes > 1 else "timm": loop(contenders.timm_ddp)}
    if _has_own_kernel():
        entries[f"{ours}, peers' kernel"] = loop(contenders.vit2d, rows, cols, own_kernel=False)
    if cols > 1 and rows == cols and whole_heads:
        entries["ColossalAI 2D"] = loop(contenders.colossalai_2d, processes)
    if cols > 1 and whole_heads:
        entries["TP + FSDP2"] = loop(contenders.timm_fsdp2, cols)
    if processes > 1:
        entries["FSDP2"] = loop(contenders.timm_fsdp2)
    entries[f"{ours}, train.py"] = partial(trainer_loop, workload)
    entries[f"{ours}, saving memory"] = loop(contenders.vit2d, rows, cols, memory="saving")
    entries[f"{ours}, no skipping"] = loop(contenders.vit2d, rows, cols, skip_work=False)
    if workload.megabits:
        entries[f"{ours}, overlap 1"] = loop(contenders.vit2d, rows, cols, overlap=1)
    for grid in grids_for(processes):
        name = f"vit2d {grid[0]}x{grid[1]}"
        entries.setdefault(name, loop(contenders.vit2d, *grid))
        if workload.megabits and grid == (1, processes):
            entries[f"{name}, overlap 1"] = loop(contenders.vit2d, *grid, overlap=1)
    return entries


def _has_own_kernel() -> bool:
    return onednn_is_faster() and not torch.cuda.is_available()


def _for_one_image(processes: int, loop: Callable[..., Loop]) -> dict[str, Loop]:
    ours, split = f"vit2d {processes}x1, tokens split", partial(loop, contenders.vit2d, token_split=processes)
    entries = {ours: split(processes, 1)}
    if _has_own_kernel():
        entries[f"{ours}, peers' kernel"] = split(processes, 1, own_kernel=False)
    entries[f"PyTorch's TP 1x{processes}"] = loop(contenders.timm_fsdp2, processes)
    if ulysses.FOLDER.exists():
        entries["DeepSpeed-Ulysses"] = loop(ulysses.deepspeed_ulysses)
    else:
        print(f"  DeepSpeed is left out. To install it: {ulysses.INSTALL}")
    rows, cols = squarest(processes)
    if cols > 1:
        entries[f"vit2d {rows}x{cols}, tokens split"] = loop(contenders.vit2d, rows, cols, token_split=rows)
    for rows, cols in grids_for(processes):
        if rows * cols == processes:
            entries[f"vit2d {rows}x{cols}, unsplit, overlap 1"] = loop(contenders.vit2d, rows, cols, overlap=1)
    return entries


def in_groups(entries: dict[str, Loop], together: int) -> list[list[tuple[str, Loop]]]:
    """Who is alive at the same time. The less sharded grids fit only one at a time, each with its variants."""
    rivals: list[tuple[str, Loop]] = []
    by_grid: dict[str, list[tuple[str, Loop]]] = {}
    for name, loop in entries.items():
        plain = name.partition(",")[0]
        is_other_grid = report.grid_of(plain) and plain in entries
        (by_grid.setdefault(plain, []) if is_other_grid else rivals).append((name, loop))
    return [rivals[start : start + together] for start in range(0, len(rivals), together)] + list(by_grid.values())


def race(workload: Workload, only: Sequence[str], options: argparse.Namespace, hosts: Sequence[Host]) -> dict[str, Any]:
    (first, first_loop), *others = line_up(workload, options.nproc).items()
    chosen = {name: loop for name, loop in others if not only or any(part in name for part in only)}
    return race_of(workload, {first: first_loop, **chosen}, options.nproc, options.rounds, options.short, hosts)


def race_of(
    workload: Workload,
    loops: dict[str, Loop],
    processes: int,
    rounds: int,
    short: bool = False,
    hosts: Sequence[Host] = (),
) -> dict[str, Any]:
    """Returns each contender's record. Its ratios are against the first one's steps."""
    (first, first_loop), *others = loops.items()
    groups = in_groups(dict(others), workload.together)
    first_steps = ["warm"] if short else ["warm", "count"]
    records = {}
    with multiprocessing.get_context("spawn").Manager() as manager:
        enter = partial(Entrant, processes=processes, hosts=hosts, manager=manager)
        with enter(first, first_loop) as ours:
            records[first] = ours.record
            for request in first_steps:
                ours.step(request)
            for entries in groups or [[]]:
                with ExitStack() as stack:
                    group = [stack.enter_context(enter(*entry)) for entry in entries]
                    for entrant in group:
                        for request in first_steps:
                            entrant.step(request)
                    halved = not short and all(report.grid_of(entrant.name) for entrant in group)
                    for _ in range(math.ceil(rounds / 2) if halved else rounds):
                        # Ours runs in the middle of each round, so that the machine's drift favours neither side.
                        order = [*group[: len(group) // 2], ours, *group[len(group) // 2 :]]
                        seconds = {entrant.name: entrant.step("time") for entrant in order}
                        for entrant in group:
                            entrant.record["ratios"].append(seconds[entrant.name] / seconds[first])
                for entrant in group:
                    _check_loss(entrant, ours, workload)
                    records[entrant.name] = entrant.record
                    print(
                        f"  {entrant.name}: {statistics.median(entrant.record['ratios']):.2f}x {first}'s time",
                        flush=True,
                    )
    return records


def _check_loss(entrant: Entrant, ours: Entrant, workload: Workload) -> None:
    """The second and third losses follow updates, so they check the gradients too."""
    tolerance = 2e-3 if workload.precision == "fp32" and not torch.cuda.is_available() else 5e-2
    for theirs, wanted in zip(entrant.record["losses"][:3], ours.record["losses"], strict=False):
        if not math.isclose(theirs, wanted, abs_tol=tolerance):
            raise SystemExit(f"{entrant.name} computes a loss of {theirs}, and {ours.name} {wanted}")


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", default="AB" if gpus else "ABCD")
    parser.add_argument("--nproc", type=int, default=gpus or 4)
    parser.add_argument("--rounds", type=int, default=5, help="halved for vit2d's other grids")
    parser.add_argument("--short", action="store_true", help="the main peers and two rounds, in under 15 minutes")
    parser.add_argument("--only", nargs="+", help="parts of the names of those to run beside vit2d")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if gpus else "fp32")
    parser.add_argument("--batch-factor", type=int, default=16 * gpus or 1, help="GPUs need larger batches")
    parser.add_argument("--peak-tflops", type=float, help="a GPU's rated peak, for model FLOP utilisation")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark/speed.json"))
    options = parser.parse_args()
    if options.short:
        options.rounds = 2
    if options.nproc > 1 and not COLOSSALAI_FOLDER.exists():
        raise SystemExit("ColossalAI is not installed: `./launch.sh test --version` installs it")
    if {"C", "D"} & set(options.workloads) and (gpus or not can_make_namespaces()):
        raise SystemExit("workloads C and D are for CPU ranks, and need root and iproute2: pass --workloads AB")

    device = torch.cuda.get_device_name() if gpus else f"{multiprocessing.cpu_count()} {platform.machine()} cores"
    results: dict[str, Any] = {
        "device": device,
        "torch": torch.__version__,
        "processes": options.nproc,
        "workloads": {},
    }
    results["peak_flops"] = options.peak_tflops and 1e12 * options.peak_tflops * options.nproc
    if options.output.exists():  # workloads can be run one at a time
        results["workloads"] = json.loads(options.output.read_text())["workloads"]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    rates: list[float] = []
    for key in options.workloads:
        workload = replace(
            WORKLOADS[key], precision=options.precision, batch=WORKLOADS[key].batch * options.batch_factor
        )
        title = workload.title + f" (batch x{options.batch_factor})" * (options.batch_factor > 1)
        print(f"{key}: {title}", flush=True)
        if not (options.short and rates):
            rates = on_ranks(options.nproc, matmul_rate, options.precision)[:1]
        with ExitStack() as stack:
            hosts = stack.enter_context(cluster(options.nproc, workload.megabits)) if workload.megabits else []
            only = [*_SHORT[key], "peers' kernel"] if options.short else options.only
            records = race(workload, only, options, hosts)
        if not options.short:
            rates += on_ranks(options.nproc, matmul_rate, options.precision)[:1]
        results["workloads"][key] = {
            "title": title,
            "settings": workload.settings,
            "megabits": workload.megabits,
            "flops": workload.architecture.training_flops * workload.batch,
            "matmul_rate": max(rates),
            "contenders": records,
        }
        results["workloads"] = dict(sorted(results["workloads"].items()))
        options.output.write_text(json.dumps(results, indent=1) + "\n")
    report.present(results, options.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
