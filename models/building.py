"""From an outline, which has shapes and no values, to a model that is ready to train."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from .errors import InputError
from .layers import Lora, ViTBlock2D, add_adapters, quantize_outline
from .parallel import Grid, matching, slots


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
    freeze_backbone: bool


def build(
    outline: nn.Module, grid: Grid, options: Options, quantization: str | None = None, lora: Lora | None = None
) -> None:
    """Parts of `outline` that are already on the grid stay as they are."""
    if lora is not None or options.freeze_backbone:
        options = _freeze_all_but_head(outline, options)
    for block in list(outline.modules()):
        if lora is not None and isinstance(block, ViTBlock2D):
            add_adapters(block, lora)
    quantize_outline(outline, quantization)
    for block in outline.modules():
        if isinstance(block, ViTBlock2D) and block.fsdp_group is None:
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


def _freeze_all_but_head(outline: nn.Module, options: Options) -> Options:
    """Returns options in which `bf16_weights` spares all that is to be trained, so that `*` means the frozen body."""
    for slot in slots(outline):
        slot.parameter.requires_grad_(slot.name.startswith("head."))
    halved = [slot.name for slot in matching(slots(outline), options.bf16_weights) if not slot.parameter.requires_grad]
    return replace(options, bf16_weights=halved)


def compiles(setting: bool | str, device_type: str) -> bool:
    if isinstance(setting, str) and setting != "auto":
        raise InputError(f"compile must be True, False or auto, not '{setting}'")
    return device_type == "cuda" if setting == "auto" else bool(setting)
