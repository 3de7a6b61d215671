"""The planner against the trainer's own steps, in every layout of four ranks: python -m benchmarks.planner

Each rank has a network namespace of its own, whose interface counts its bytes. This needs root and iproute2.
"""

import argparse
import os
from dataclasses import dataclass
from statistics import median

from tests.support.network import bytes_sent, can_make_namespaces, cluster
from tests.support.planning import Stepper
from tests.support.processes import on_ranks
from vit2d.engine.planning import Estimate, Hardware, recommend
from vit2d.models.parallel import World, divisors, grids_for

from .measuring import timed
from .report import markdown

_RANKS, _ROUNDS = 4, 3
_SUSTAINED_FLOPS = 0.04e12  # the planner's own assumption for a CPU rank
_DINOV3 = "rope_type=dinov3 pos_embed=none reg_tokens=4 mlp_layer=swiglu act_layer=silu key_bias=false init_values=1"


@dataclass(frozen=True)
class Workload:
    model: str  # keys of that section
    others: str
    megabits: int

    @property
    def settings(self) -> str:
        keys = " ".join(f"model.{key}" for key in f"name=vit_base_2d_patch16_224 {self.model}".split())
        return f"{keys} {self.others}"


# The formulas and constants were mended with the first kind in view. The second kind is only for judging them.
FOR_TUNING = {
    "many images": Workload("embed_dim=256 num_heads=4 depth=4 img_size=112", "train.batch_size=32", 400),
    "one image": Workload("embed_dim=192 num_heads=4 depth=3 img_size=512", "train.batch_size=1", 200),
    "wide, LoRA": Workload("embed_dim=512 num_heads=8 depth=3 img_size=96 lora.rank=4", "train.batch_size=4", 400),
    "saving": Workload(
        "embed_dim=256 num_heads=4 depth=4 img_size=224", "train.batch_size=4 parallel.memory=saving", 1000
    ),
    "DINOv3's block, two images": Workload(
        f"embed_dim=240 num_heads=6 depth=4 img_size=384 {_DINOV3}", "train.batch_size=2", 300
    ),
    "Segmentation, recomputed": Workload(
        "embed_dim=192 num_heads=3 depth=4 img_size=448",
        "task=segmentation train.batch_size=1 train.recompute=true",
        500,
    ),
    "LoRA over int8, attention pooling": Workload(
        "embed_dim=384 num_heads=12 depth=5 img_size=160 lora.rank=8 quantization=int8 "
        "global_pool=map class_token=false",
        "train.batch_size=12",
        250,
    ),
    "Video in two passes, saving": Workload(
        "embed_dim=320 num_heads=8 depth=3 img_size=128 num_frames=8 tubelet_size=2 global_pool=avg",
        "train.batch_size=8 train.accumulation=2 parallel.memory=saving",
        800,
    ),
}
HELD_OUT = {
    "Registers, three images": Workload(
        "embed_dim=288 num_heads=6 depth=5 img_size=320 reg_tokens=4 qk_norm=true", "train.batch_size=3", 600
    ),
    "Segmentation, two images, saving": Workload(
        "embed_dim=160 num_heads=5 depth=4 img_size=480",
        "task=segmentation train.batch_size=2 parallel.memory=saving",
        350,
    ),
    "LoRA, one large image, recomputed": Workload(
        "embed_dim=256 num_heads=8 depth=3 img_size=640 lora.rank=4 global_pool=avg",
        "train.batch_size=1 train.recompute=true",
        700,
    ),
    "Wide and shallow, SGD, two passes": Workload(
        "embed_dim=448 num_heads=7 depth=2 img_size=144",
        "train.batch_size=16 train.accumulation=2 optimizer.name=sgd",
        450,
    ),
}


@dataclass(frozen=True)
class Measured:
    estimate: Estimate
    seconds: float
    bytes_sent: float
    memory: float


def measure(workload: Workload) -> list[Measured]:
    """The layouts take single steps in turn, so that the machine's drift favours none."""
    world, rate, cores = World(), workload.megabits * 1e6 / 8, os.cpu_count() or 1
    hardware = Hardware(80e9, _SUSTAINED_FLOPS, rate, rate, per_node=1, ranks_per_core=max(1, _RANKS / cores))
    layouts = [(rows, cols, split) for rows, cols in grids_for(_RANKS) for split in divisors(rows)]
    steppers = [
        Stepper(workload.settings, f"parallel.grid={rows}x{cols} parallel.token_split={split}")
        for rows, cols, split in layouts
    ]
    seconds: list[list[float]] = [[] for _ in steppers]
    sent = [0] * len(steppers)
    for _ in range(1 + _ROUNDS):
        for number, stepper in enumerate(steppers):
            before = bytes_sent("eth0")
            seconds[number].append(timed(world, stepper.step))
            sent[number] = max(world.collect(bytes_sent("eth0") - before))
    return [
        Measured(stepper.estimate(hardware), median(times[1:]), size, stepper.peak_memory())
        for stepper, times, size in zip(steppers, seconds, sent, strict=True)
    ]


def _details(results: list[Measured]) -> str:
    rows = [["Layout", "Seconds", "Estimated", "MB sent", "Estimated", "Peak MB", "Estimated"]]
    for one in results:
        sizes = (one.bytes_sent, one.estimate.bytes_sent, one.memory, one.estimate.memory)
        times = (f"{one.seconds:.2f}", f"{one.estimate.seconds:.2f}")
        rows.append([one.estimate.layout.name, *times, *(f"{size / 1e6:.1f}" for size in sizes)])
    return markdown(rows)


def _summary(name: str, results: list[Measured]) -> list[str]:
    sent = [one.estimate.bytes_sent / one.bytes_sent - 1 for one in results]
    memory = [one.estimate.memory / one.memory - 1 for one in results]
    choice = recommend([one.estimate for one in results])
    loss = next(one.seconds for one in results if one.estimate is choice) / min(one.seconds for one in results) - 1
    return [name, *(f"{max(errors, key=abs):+.1%}" for errors in (sent, memory)), choice.layout.name, f"{loss:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="the workloads that the planner was mended on")
    parser.add_argument("--only", default="", help="part of a workload's name")
    options = parser.parse_args()
    if not can_make_namespaces():
        raise SystemExit("this needs root and iproute2")
    rows = [["Workload", "Bytes, worst error", "Memory, worst error", "Its choice", "Slower than the fastest by"]]
    for name, workload in (FOR_TUNING if options.tuning else HELD_OUT).items():
        if options.only in name:
            with cluster(_RANKS, workload.megabits) as hosts:
                results = on_ranks(_RANKS, measure, workload, hosts=hosts, timeout=1800)[0]
            print(f"\n{name}\n{_details(results)}", flush=True)
            rows.append(_summary(name, results))
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
