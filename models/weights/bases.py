"""Files that hold only what was trained, and name the weights from which the frozen rest comes."""

import hashlib
from collections.abc import Mapping

import torch

from ..errors import InputError
from ..layers import SplitLinear
from ..parallel import Grid, Slot, World, slots
from ..vit import VisionTransformer2D
from .adapt import fit
from .adapters import is_adapter
from .contents import Base, LazyTensor, Weights


def fingerprint(tensors: Mapping[str, LazyTensor], world: World | None = None) -> str:
    """Of the names, dtypes, shapes and every byte. The ranks of a `world` share the reading."""

    def digest(name: str) -> bytes:
        tensor = tensors[name]
        hashed = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(errors="backslashreplace"))
        hashed.update(tensor.load().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return hashed.digest()

    names = sorted(tensors)
    return hashlib.sha256(b"".join(world.share_out(digest, names) if world else map(digest, names))).hexdigest()


def require_same_base(base: Base, weights: Weights, of: str, world: World | None = None) -> None:
    if fingerprint(weights.as_saved, world) != base.fingerprint:
        raise InputError(
            f"{weights.origin} is not the base that {of} was trained on: its tensors have another fingerprint than "
            f"{base.location} had. Name an unchanged copy."
        )


def require_unchanged_bases(weights: Weights, world: World | None = None) -> None:
    if weights.base is not None and weights.opened_base is not None:
        require_same_base(weights.base, weights.opened_base, weights.origin, world)
        require_unchanged_bases(weights.opened_base, world)


def supplied_by(weights: Weights, model: VisionTransformer2D) -> list[Slot]:
    """The frozen parameters that follow from `weights` alone. A head may also follow from the data's classes."""
    tensors = fit(weights, model.architecture).tensors
    return [
        slot
        for slot in slots(model)
        if not slot.parameter.requires_grad
        and _tensor_name(slot) in tensors
        and not (slot.name.startswith("head.") or is_adapter(slot.name))
    ]


def put_on_base(weights: Weights, opened: Weights) -> None:
    """Gives `weights` the tensors that they left out, as their model held them. The fingerprint is not yet checked."""
    assert weights.base is not None
    outline = VisionTransformer2D(
        grid=Grid(device="meta"), freeze_backbone=True, bf16_weights=weights.base.bf16_weights, **weights.facts
    )
    weights.opened_base, tensors = opened, fit(opened, outline.architecture).tensors
    for slot in supplied_by(opened, outline):
        if slot.name in weights.tensors or slot.name not in tensors:
            continue
        weights.tensors[slot.name] = tensors[slot.name]
        if slot.parameter.dtype == torch.bfloat16:
            weights.tensors[slot.name] = tensors[slot.name].then(torch.Tensor.bfloat16)
        elif not slot.parameter.is_floating_point():
            weights.unrounded.append(slot.name)


def _tensor_name(slot: Slot) -> str:
    """A quantized layer's scales follow from its weight."""
    is_scale = isinstance(slot.owner, SplitLinear) and slot.attribute != "bias"
    return slot.name.removesuffix(slot.attribute) + "weight" if is_scale else slot.name
