"""Fitting weights to another image size, patch size, channel count, clip length or class count."""

from dataclasses import dataclass, field
from functools import partial

import torch
from timm.layers import resample_patch_embed
from torch import Tensor

from ..architecture import Architecture, Clash, options
from ..errors import InputError
from ..layers import Scheme
from .adapters import merge_adapters
from .contents import LazyTensor, Weights
from .positions import fit_positions

HEAD = ("head.weight", "head.bias")


@dataclass
class Fitted:
    tensors: dict[str, LazyTensor]
    changes: dict[str, str] = field(default_factory=dict)  # what was done, by tensor
    left_out: list[str] = field(default_factory=list)  # the head's tensors, if it is not kept
    unused: list[str] = field(default_factory=list)  # others that the model has no use for


def refuse_other_architecture(weights: Weights, model: Architecture, strict: bool) -> None:
    """Differences that only add or remove tensors pass when not `strict`."""
    facts, clashes = weights.facts, {Clash.REFUSED}
    if strict:
        clashes.add(Clash.TENSORS)
    if strict and model.num_classes and facts["num_classes"] == model.num_classes:
        clashes.add(Clash.HEAD)
    different = [
        name
        for name in model.differs_from(model.supposing(facts))
        if name in facts and options()[name].clash in clashes
    ]
    if different:
        pairs = "; ".join(f"{name} is {facts[name]} there and {getattr(model, name)} here" for name in different)
        raise InputError(f"{weights.origin} is for a different architecture: {pairs}")


def fit(weights: Weights, model: Architecture) -> Fitted:
    fitted, facts = Fitted(dict(weights.tensors)), weights.facts
    tensors, merges = fitted.tensors, facts.get("lora") not in (None, model.lora)
    if merges or facts.get("quantization") != model.quantization:
        for name in weights.unrounded:
            tensors[name] = tensors[name].then(partial(_as_quantized, Scheme.parse(facts["quantization"])))
    if merges:
        merge_adapters(tensors, facts["lora"].scale)
    if "patch_embed.proj.weight" in tensors:
        _fit_kernel(fitted, model, weights.origin)
    if "pos_embed" in tensors and weights.position_grid and (change := fit_positions(tensors, weights, model)):
        fitted.changes["pos_embed"] = change
    _fit_head(fitted, model, facts["num_classes"])
    _fit_mask_token(fitted, model)
    return fitted


def _fit_mask_token(fitted: Fitted, model: Architecture) -> None:
    """No output depends on it, so either side may lack it."""
    if model.mask_token and "mask_token" not in fitted.tensors:
        fitted.tensors["mask_token"] = LazyTensor.zeros(1, model.embed_dim)
        fitted.changes["mask_token"] = "zeros (the weights have none)"
    elif not model.mask_token and "mask_token" in fitted.tensors:
        del fitted.tensors["mask_token"]
        fitted.unused.append("mask_token")


def _fit_head(fitted: Fitted, model: Architecture, classes: int) -> None:
    if classes != model.num_classes and (classes or "head.bias" not in fitted.tensors):
        fitted.left_out = [name for name in HEAD if fitted.tensors.pop(name, None)]
        if model.num_classes:
            had = f"{classes} classes" if classes else "no head for them"
            fitted.changes |= dict.fromkeys(HEAD, f"reset for {model.num_classes} classes (the weights have {had})")


def _fit_kernel(fitted: Fitted, model: Architecture, origin: str) -> None:
    kernel = fitted.tensors["patch_embed.proj.weight"]
    depth = [model.tubelet_size] if model.num_frames else []
    shape = (model.embed_dim, model.in_chans, *depth, model.patch_size, model.patch_size)
    if kernel.shape == shape:
        return
    if len(kernel.shape) == 5 and (not depth or kernel.shape[2] != depth[0]):
        raise InputError(f"{origin} is for video with tubelet_size {kernel.shape[2]}, and this model is not")
    channels, patch, inflates = kernel.shape[1], kernel.shape[-1], len(kernel.shape) < len(shape)

    def change(weight: Tensor) -> Tensor:
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        if channels != model.in_chans:
            # A grey image, repeated in every channel, then gives the response that it gave before.
            if model.in_chans == 1:
                weight = weight.sum(1, keepdim=True)
            else:
                weight = weight[:, torch.arange(model.in_chans) % channels] * (channels / model.in_chans)
        if patch != model.patch_size:
            resized = resample_patch_embed(weight.flatten(1, -3), [model.patch_size] * 2)
            weight = resized.unflatten(1, weight.shape[1:-2])
        return weight[:, :, None].expand(shape) / depth[0] if inflates else weight

    fitted.tensors["patch_embed.proj.weight"] = kernel.then(change, shape)
    changes = {
        f"{channels} to {model.in_chans} channels": channels != model.in_chans,
        f"patch size {patch} to {model.patch_size}": patch != model.patch_size,
        f"inflated to tubelets of {model.tubelet_size} frames": inflates,
    }
    fitted.changes["patch_embed.proj.weight"] = ", ".join(text for text, applies in changes.items() if applies)


def _as_quantized(scheme: Scheme, weight: Tensor) -> Tensor:
    parts = scheme.encode(weight)
    return scheme.decode(parts["weight"].flatten(1), parts["scale"], parts.get("zero_point")).view(weight.shape)
