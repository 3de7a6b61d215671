"""The base of a frozen backbone: the weights that supply the tensors which a run's own files leave out."""

import hashlib
from collections.abc import Mapping

import torch

from ..checkpoint import Base
from ..errors import InputError
from ..layers import SplitLinear
from ..parallel import Grid, Slot, World, slots
from ..vit import VisionTransformer2D
from .adapt import adapt, is_adapter
from .contents import LazyTensor, Weights


def fingerprint(tensors: Mapping[str, LazyTensor], world: World | None = None) -> str:
    """Returns a SHA-256 of the names, dtypes, shapes and every byte. The ranks of a `world` share the reading."""

    def digest(name: str) -> bytes:
        tensor = tensors[name]
        hashed = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(errors="backslashreplace"))
        hashed.update(tensor.load().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        return hashed.digest()

    names = sorted(tensors)
    digests = world.share_out(digest, names) if world else map(digest, names)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def require_same_base(base: Base, weights: Weights, run: str, world: World | None = None) -> None:
    """Refuses `weights` unless they have the fingerprint that `run` recorded for its base."""
    if fingerprint(weights.as_saved, world) != base.fingerprint:
        raise InputError(
            f"{weights.origin} is not the base that {run} was trained on: its tensors have another fingerprint than "
            f"{base.location} had. Name an unchanged copy."
        )


def require_unchanged_bases(weights: Weights, world: World | None = None) -> None:
    """Checks the fingerprint of the base, of that one's base, and so on."""
    if weights.base is not None and weights.opened_base is not None:
        require_same_base(weights.base, weights.opened_base, weights.origin, world)
        require_unchanged_bases(weights.opened_base, world)


def slots_supplied_by(weights: Weights, model: VisionTransformer2D) -> list[Slot]:
    """Returns the frozen parameters that `weights` alone determine. A head may also depend on the data's classes."""
    tensors = adapt(weights, model.architecture).tensors
    return [
        slot
        for slot in slots(model)
        if not slot.parameter.requires_grad
        and _state_dict_key(slot) in tensors
        and not (slot.name.startswith("head.") or is_adapter(slot.name))
    ]


def fill_from_base(weights: Weights, opened_base: Weights) -> None:
    """Adds the tensors that `weights` left out, as their model held them. The fingerprint is not yet checked."""
    assert weights.base is not None
    meta_model = VisionTransformer2D(
        grid=Grid(device="meta"), freeze_backbone=True, bf16_weights=weights.base.bf16_weights, **weights.known_fields
    )
    weights.opened_base = opened_base
    tensors = adapt(opened_base, meta_model.architecture).tensors
    for slot in slots_supplied_by(opened_base, meta_model):
        if slot.name in weights.tensors or slot.name not in tensors:
            continue
        weights.tensors[slot.name] = tensors[slot.name]
        if slot.parameter.dtype == torch.bfloat16:
            weights.tensors[slot.name] = tensors[slot.name].map(torch.Tensor.bfloat16)
        elif not slot.parameter.is_floating_point():
            weights.quantized_in_training.append(slot.name)


def _state_dict_key(slot: Slot) -> str:
    """Returns the key that a parameter is loaded from. A quantized layer's scales come from its weight."""
    if isinstance(slot.owner, SplitLinear) and slot.attribute != "bias":
        return slot.name.removesuffix(slot.attribute) + "weight"
    return slot.name
