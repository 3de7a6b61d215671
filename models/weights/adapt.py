"""Adapts weights to a model with another image size, patch size, channel count, clip length, head or LoRA."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from timm.layers import resample_patch_embed
from torch import Tensor

from ..architecture import Architecture, Clash, options
from ..errors import InputError
from ..layers import Scheme
from .contents import LazyTensor, Weights, at_least_fp32
from .head import fit_head
from .positions import fit_positions

_KERNEL = "patch_embed.proj.weight"


@dataclass
class Adapted:
    """A state dict that fits a model, and how it differs from the source's."""

    tensors: dict[str, LazyTensor]
    changes: dict[str, str] = field(default_factory=dict)  # what was done, by key
    dropped_head: list[str] = field(default_factory=list)  # the head's keys, if it is not kept
    unused: list[str] = field(default_factory=list)  # other keys that the model has no use for


def require_same_architecture(weights: Weights, model: Architecture, strict: bool) -> None:
    """Refuses weights for another architecture. Differences that only add or remove tensors pass unless `strict`."""
    known = weights.known_fields
    refused = {Clash.REFUSED}
    if strict:
        refused.add(Clash.TENSORS)
    if strict and model.num_classes and known["num_classes"] == model.num_classes:
        refused.add(Clash.HEAD)
    different = [
        name
        for name in model.differs_from(model.supposing(known))
        if name in known and options()[name].clash in refused
    ]
    if different:
        pairs = "; ".join(f"{name} is {known[name]} there and {getattr(model, name)} here" for name in different)
        raise InputError(f"{weights.origin} is for a different architecture: {pairs}")


def adapt(weights: Weights, model: Architecture) -> Adapted:
    """Returns the tensors of `weights` as the model needs them. It changes neither argument."""
    adapted = Adapted(dict(weights.tensors))
    tensors = adapted.tensors
    known = weights.known_fields
    merges_lora = known.get("lora") not in (None, model.lora)
    if merges_lora or known.get("quantization") != model.quantization:
        # The model will not round the base's tensors as the run did, so that is done here.
        for name in weights.quantized_in_training:
            tensors[name] = tensors[name].map(partial(_fake_quantize, Scheme.parse(known["quantization"])))
    if merges_lora:
        _merge_adapters(tensors, known["lora"].scale)
    if _KERNEL in tensors:
        _fit_patch_embedding(adapted, model, weights.origin)
    if "pos_embed" in tensors and weights.position_grid:
        change = fit_positions(tensors, weights, model)
        if change:
            adapted.changes["pos_embed"] = change
    adapted.dropped_head, head_changes = fit_head(tensors, known["num_classes"], model.num_classes)
    adapted.changes |= head_changes
    _fit_mask_token(adapted, model)
    return adapted


def _fit_mask_token(adapted: Adapted, model: Architecture) -> None:
    """Adds or removes the mask token. No output depends on it, so either side may lack it."""
    if model.mask_token and "mask_token" not in adapted.tensors:
        adapted.tensors["mask_token"] = LazyTensor.zeros(1, model.embed_dim)
        adapted.changes["mask_token"] = "zeros (the weights have none)"
    elif not model.mask_token and "mask_token" in adapted.tensors:
        del adapted.tensors["mask_token"]
        adapted.unused.append("mask_token")


def _fit_patch_embedding(adapted: Adapted, model: Architecture, origin: str) -> None:
    kernel = adapted.tensors[_KERNEL]  # [width, channels, (frames,) patch, patch]
    frames = [model.tubelet_size] if model.num_frames else []
    shape = (model.embed_dim, model.in_chans, *frames, model.patch_size, model.patch_size)
    if kernel.shape == shape:
        return
    if len(kernel.shape) == 5 and (not frames or kernel.shape[2] != model.tubelet_size):
        raise InputError(f"{origin} is for video with tubelet_size {kernel.shape[2]}, and this model is not")
    channels = kernel.shape[1]
    patch_size = kernel.shape[-1]
    inflates = len(kernel.shape) < len(shape)

    def change(weight: Tensor) -> Tensor:
        weight = at_least_fp32(weight)
        if channels != model.in_chans:
            # A grey image, repeated in every channel, then gives the response that it gave before.
            if model.in_chans == 1:
                weight = weight.sum(1, keepdim=True)
            else:
                weight = weight[:, torch.arange(model.in_chans) % channels] * (channels / model.in_chans)
        if patch_size != model.patch_size:
            resized = resample_patch_embed(weight.flatten(1, -3), [model.patch_size] * 2)
            weight = resized.unflatten(1, weight.shape[1:-2])
        if inflates:
            weight = weight[:, :, None].expand(shape) / model.tubelet_size
        return weight

    adapted.tensors[_KERNEL] = kernel.map(change, shape)
    changes = {
        f"{channels} to {model.in_chans} channels": channels != model.in_chans,
        f"patch size {patch_size} to {model.patch_size}": patch_size != model.patch_size,
        f"inflated to tubelets of {model.tubelet_size} frames": inflates,
    }
    adapted.changes[_KERNEL] = ", ".join(text for text, applies in changes.items() if applies)


def _fake_quantize(scheme: Scheme, weight: Tensor) -> Tensor:
    """Returns the values that `weight` has after quantizing and dequantizing."""
    parts = scheme.encode(weight)
    return scheme.decode(parts["weight"].flatten(1), parts["scale"], parts.get("zero_point")).view(weight.shape)


def is_adapter(name: str) -> bool:
    """Returns whether a key is that of one of LoRA's factors."""
    return name.endswith((".lora.A", ".lora.B"))


def lora_layers(names: Iterable[str]) -> list[str]:
    """Returns the layers that have an adapter among these keys."""
    return [name.removesuffix(".lora.A") for name in names if name.endswith(".lora.A")]


def merge_lora(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Returns weight + scale * b @ a, in at least fp32, since bf16 would round most of the change away.

    A fused layer may have a pair of factors for each of its matrices, stacked along the first dimension.
    """
    dtype = torch.promote_types(weight.dtype, torch.float32)
    rank = b.shape[1]
    matrices = len(a) // rank
    change = b.to(dtype).view(matrices, -1, rank) @ a.to(dtype).view(matrices, rank, -1)
    return change.view(weight.shape).mul_(scale).add_(weight)


def _merge_adapters(tensors: dict[str, LazyTensor], scale: float) -> None:
    def merge(a: LazyTensor, b: LazyTensor, weight: Tensor) -> Tensor:
        return merge_lora(weight, a.load(), b.load(), scale)

    for layer in lora_layers(tensors):
        a = tensors.pop(f"{layer}.lora.A")
        b = tensors.pop(f"{layer}.lora.B")
        tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"].map(partial(merge, a, b))
