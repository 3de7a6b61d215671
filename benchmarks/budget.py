"""Workload E, a step within a budget of memory: python -m benchmarks.budget

Four CPU ranks train on four large images. A rank's memory is too little for one image's activations, so accumulation
cannot help data parallelism. Every contender's peak is measured, and the fastest that fits counts. vit2d runs what its
planner chooses. All multiply matrices with torch's own kernel, and the command fails unless their losses agree.
"""

import argparse
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from vit2d.engine.config import load_config
from vit2d.engine.planning import Hardware, plan, recommend
from vit2d.models.registry import outline

from . import contenders
from .contenders import Contender, Workload
from .measuring import bare_loop
from .report import markdown
from .speed import Loop, race_of

RANKS = 4
E = Workload(
    "Width 256, four images of 448 pixels",
    "vit_small_2d_patch16_224",
    RANKS,
    {"img_size": 448, "embed_dim": 256, "num_heads": 4, "num_classes": 10},
    together=3,
)
_UNPLANNED = 20e6  # bytes that count here and not in the planner: every rank's copy of the whole batch, and the heap's
_aten = torch.ops.aten
_EXPENSIVE = (_aten.mm.default, _aten.addmm.default, _aten._scaled_dot_product_flash_attention_for_cpu.default)


def _save_products(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if operator in _EXPENSIVE else CheckpointPolicy.PREFER_RECOMPUTE


def peer(cols: int, full: int, selective: bool, accumulation: int = 1) -> Contender:
    """timm under FSDP2 and tensor parallelism. It checkpoints `full` blocks, and the rest too if `selective`."""
    contender = contenders.timm_fsdp2(E, cols, reshard=True)
    blocks: Any = contender.model.get_submodule("blocks")
    for index, block in enumerate(blocks):
        if index < full:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        elif selective:
            contexts = partial(create_selective_checkpoint_contexts, _save_products)
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    return _accumulating(contender, accumulation)


def _accumulating(contender: Contender, count: int) -> Contender:
    """Runs the backward pass of all micro-batches but the last within the loss."""

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        *earlier, last = zip(images.chunk(count), labels.chunk(count), strict=True)
        total = torch.zeros(())
        for micro_batch in earlier:
            part = contender.loss(*micro_batch) / count
            part.backward()
            total += part.detach()
        return total + contender.loss(*last) / count

    return replace(contender, loss=loss)


def ours(budget: float, accumulation: int) -> tuple[str, Loop]:
    """Returns the planner's choice for this accumulation, and its loop."""
    gigabytes = (budget - _UNPLANNED) / 0.92e9  # the planner fills 92% of a device
    settings = f"train.recompute=auto train.accumulation={accumulation} parallel.device_memory_gb={gigabytes}"
    config = load_config(None, settings.split(), E.settings)
    hardware = Hardware.of(config.parallel, torch.device("cpu"), RANKS)
    layout = recommend(plan(outline(E.model, **E.overrides), config, RANKS, hardware)).layout
    name = f"vit2d {layout.name}, {layout.mode}, {layout.accumulation} x, recompute {layout.recompute}"
    options = {"token_split": layout.token_split, "memory": layout.mode, "recompute": layout.recompute.setting}
    return name, partial(bare_loop, E, partial(_ours, layout.rows, layout.cols, layout.accumulation, options))


def _ours(rows: int, cols: int, accumulation: int, options: dict[str, Any]) -> Contender:
    return _accumulating(contenders.vit2d(E, rows, cols, own_kernel=False, **options), accumulation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=160, help="for a rank's tensors")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    budget = 1e6 * options.megabytes
    entries = dict(ours(budget, accumulation) for accumulation in (1, 2))
    peers: dict[str, tuple[Any, ...]] = {
        "FSDP2": (1, 0, False),
        "FSDP2, selective": (1, 0, True),
        "FSDP2, 3 blocks in full and the rest selective": (1, 3, True),
        "FSDP2, 5 blocks in full": (1, 5, False),
        "FSDP2, 7 blocks in full": (1, 7, False),
        "TP + FSDP2, 2 x": (2, 0, False, 2),
        "TP + FSDP2, 2 x, selective": (2, 0, True, 2),
    }
    entries |= {name: partial(bare_loop, E, partial(peer, *arguments)) for name, arguments in peers.items()}
    records = race_of(E, entries, RANKS, options.rounds)

    rows = [[E.title, "Peak MB", "Fits", "Seconds a step", "Against the first row"]]
    for name, record in records.items():
        fits = "yes" if record["memory"] <= budget else "no"
        times = [f"{median(values):.2f}" for values in (record["seconds"], record["ratios"] or [1])]
        rows.append([name, f"{record['memory'] / 1e6:.0f}", fits, *times])
    print(markdown(rows))


if __name__ == "__main__":
    main()
