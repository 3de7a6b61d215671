"""From an outline, which has shapes and no values, to a model that is ready to train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from .architecture import Architecture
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


def build(outline: nn.Module, grid: Grid, spec: Architecture, options: Options) -> None:
    for transform in _TRANSFORMS:
        transform(outline, grid, spec, options)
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


def _quantize(outline: nn.Module, grid: Grid, spec: Architecture, options: Options) -> None:
    quantize_outline(outline, spec.quantization)


def _recompute(outline: nn.Module, grid: Grid, spec: Architecture, options: Options) -> None:
    if options.recompute:
        for block in _blocks(outline):
            block.recompute()


def _compile(outline: nn.Module, grid: Grid, spec: Architecture, options: Options) -> None:
    for block in _blocks(outline):
        block.compiled = compiles(options.compile, grid.device.type)


def _blocks(outline: nn.Module) -> list[ViTBlock2D]:
    return [layer for layer in outline.modules() if isinstance(layer, ViTBlock2D)]


_TRANSFORMS: tuple[Callable[[nn.Module, Grid, Architecture, Options], None], ...] = (_quantize, _recompute, _compile)
