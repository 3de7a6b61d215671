"""Quantizes and dequantizes a model, without gathering more than one tensor at a time."""

from dataclasses import asdict
from typing import Any

from torch.distributed.fsdp import FSDPModule

from ..errors import InputError
from ..layers import Scheme
from ..vit import VisionTransformer2D
from .load import read_slot, state_dict_slots, write_slot


def quantize(model: VisionTransformer2D, scheme: str) -> VisionTransformer2D:
    """Returns a copy whose blocks' linear layers and patch embedding hold frozen "int8", "fp8" or "int4" weights.

    "int4" has groups of 32 inputs; "int4-g64" has groups of 64. The head, norms and biases stay trainable.
    """
    return _rebuilt(model, str(Scheme.parse(scheme)))


def dequantize(model: VisionTransformer2D) -> VisionTransformer2D:
    """Returns a trainable copy with the values that the quantized weights stand for."""
    return _rebuilt(model, None)


def _rebuilt(model: VisionTransformer2D, quantization: str | None) -> VisionTransformer2D:
    # FSDP2 gives a module a class of its own, which derives from the one that it was built as.
    built_as = type(model).__bases__[-1] if isinstance(model, FSDPModule) else type(model)
    if built_as is not VisionTransformer2D:
        raise InputError(f"only a VisionTransformer2D can be rebuilt, not a {built_as.__name__}: pass its body")
    arguments: dict[str, Any] = asdict(model.architecture) | model.options | {"quantization": quantization}
    copy = VisionTransformer2D(grid=model.grid, **arguments).train(model.training)
    for old, new in zip(state_dict_slots(model), state_dict_slots(copy), strict=True):
        write_slot(new, read_slot(old))
    return copy
