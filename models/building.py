"""From a model on the meta device, which has shapes and no values, to one that is ready to train."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from torch import nn

from .errors import InputError
from .layer_settings import Recomputation
from .layers import Lora, ViTBlock2D, add_adapters, quantize_outline
from .parallel import Grid, ShardOptions, matching, slots


@dataclass(frozen=True)
class Options(ShardOptions):
    """The options of `Grid.shard`, and those that are applied before it. `VisionTransformer2D` explains each."""

    recompute: bool | str | Mapping[str, int] = False
    compile: bool | str = False
    freeze_backbone: bool = False


def build(
    outline: nn.Module, grid: Grid, options: Options, quantization: str | None = None, lora: Lora | None = None
) -> None:
    """Freezes, adapts, quantizes and shards `outline`, in place. Parts that are already on the grid stay so."""
    blocks = [module for module in outline.modules() if isinstance(module, ViTBlock2D)]
    if lora is not None or options.freeze_backbone:
        options = _freeze_all_but_head(outline, options)
    if lora is not None:
        for block in blocks:
            add_adapters(block, lora)
    quantize_outline(outline, quantization)
    recomputation = Recomputation.of(options.recompute)
    for index, block in enumerate(block for block in blocks if block.fsdp_group is None):
        if recomputation.kind(index) != "none":
            block.recompute(selective=recomputation.kind(index) == "selective")
        block.compiled = block.compiled or compiles(options.compile, grid.device.type)
    grid.shard(outline, **{entry.name: getattr(options, entry.name) for entry in fields(ShardOptions)})


def _freeze_all_but_head(outline: nn.Module, options: Options) -> Options:
    """Freezes the backbone. Returns options whose `bf16_weights` name only frozen ones, so that `*` spares the head."""
    for slot in slots(outline):
        slot.parameter.requires_grad_(slot.name.startswith("head."))
    named = matching(slots(outline), options.bf16_weights)
    return replace(options, bf16_weights=tuple(slot.name for slot in named if not slot.parameter.requires_grad))


def compiles(setting: bool | str, device_type: str) -> bool:
    """Returns whether this value of `compile` compiles the blocks on such a device."""
    if isinstance(setting, str) and setting != "auto":
        raise InputError(f"compile must be True, False or auto, not '{setting}'")
    return device_type == "cuda" if setting == "auto" else bool(setting)
