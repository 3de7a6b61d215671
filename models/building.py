"""From an outline, which has shapes and no values, to a model that is ready to train."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from .errors import InputError
from .layers import ViTBlock2D, quantize_outline
from .parallel import Grid


@dataclass(frozen=True)
class Options:
    """How a model is held and run. `VisionTransformer2D` explains each."""

    seed: int
    dtype: torch.dtype
    precision: str
    recompute: bool
    memory: str
    offload: bool
    bf16_weights: Sequence[str]
    compile: bool | str
    overlap: int | str


def build(outline: nn.Module, grid: Grid, options: Options, quantization: str | None = None) -> None:
    """Parts of `outline` that are already on the grid stay as they are."""
    quantize_outline(outline, quantization)
    for block in outline.modules():
        if isinstance(block, ViTBlock2D) and block.grid_unit is None:
            if options.recompute:
                block.recompute()
            block.compiled = block.compiled or compiles(options.compile, grid.device.type)
    grid.shard(
        outline,
        seed=options.seed,
        dtype=options.dtype,
        precision=options.precision,
        memory=options.memory,
        offload=options.offload,
        bf16_weights=options.bf16_weights,
        overlap=options.overlap,
    )


def compiles(setting: bool | str, device_type: str) -> bool:
    if isinstance(setting, str) and setting != "auto":
        raise InputError(f"compile must be True, False or auto, not '{setting}'")
    return device_type == "cuda" if setting == "auto" else bool(setting)
