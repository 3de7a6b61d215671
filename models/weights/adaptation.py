"""Fitting weights to another image size, patch size, channel count, clip length or class count."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed, resample_patch_embed
from torch import Tensor

from ..architecture import Architecture, Clash, options
from ..errors import InputError
from .contents import LazyTensor, Weights

HEAD = ("head.weight", "head.bias")


@dataclass
class Fitted:
    tensors: dict[str, LazyTensor]
    changes: dict[str, str] = field(default_factory=dict)  # what was done, by tensor
    left_out: list[str] = field(default_factory=list)


def refuse_other_architecture(weights: Weights, model: Architecture, strict: bool) -> None:
    """Differences that only add or remove tensors pass when not `strict`."""
    facts = weights.facts
    clashes = (Clash.REFUSED, Clash.TENSORS) if strict else (Clash.REFUSED,)
    different = [
        name
        for name, option in options().items()
        if option.clash in clashes
        and name in facts
        and _effect(name, facts[name], model) != _effect(name, getattr(model, name), model)
    ]
    if different:
        pairs = "; ".join(f"{name} is {facts[name]} there and {getattr(model, name)} here" for name in different)
        raise InputError(f"{weights.origin} is for a different architecture: {pairs}")


def _effect(name: str, value: Any, model: Architecture) -> Any:
    """What a field's value means for the tensors."""
    if name == "mlp_ratio":
        return int(value * model.embed_dim)
    return bool(value) if name == "init_values" else value


def fit(weights: Weights, model: Architecture) -> Fitted:
    fitted = Fitted(dict(weights.tensors))
    if "patch_embed.proj.weight" in fitted.tensors:
        _fit_kernel(fitted, model, weights.origin)
    if "pos_embed" in fitted.tensors and weights.position_grid not in (None, model.tokens.patch_grid):
        _fit_positions(fitted, model, weights)
    classes = weights.facts["num_classes"]
    if classes != model.num_classes and (classes or "head.bias" not in fitted.tensors):
        fitted.left_out = [name for name in HEAD if fitted.tensors.pop(name, None)]
        if model.num_classes:
            had = f"{classes} classes" if classes else "no head"
            fitted.changes |= dict.fromkeys(HEAD, f"reset for {model.num_classes} classes (the weights have {had})")
    return fitted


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


def _fit_positions(fitted: Fitted, model: Architecture, weights: Weights) -> None:
    assert weights.position_grid is not None
    (old_steps, *old_plane), (steps, *plane) = weights.position_grid, model.tokens.patch_grid

    def change(positions: Tensor) -> Tensor:
        positions = positions.to(torch.promote_types(positions.dtype, torch.float32))
        planes = model.tokens.patches_of(positions)[0].unflatten(0, (old_steps, -1))  # [time steps, patches, width]
        if plane != old_plane:
            planes = torch.cat(
                [
                    resample_abs_pos_embed(one[None], plane, old_plane, 0, antialias=weights.antialias_positions)
                    for one in planes
                ]
            )
        if steps != old_steps:
            planes = F.interpolate(planes.permute(1, 2, 0), size=steps, mode="linear").permute(2, 0, 1)
        return torch.cat([model.tokens.prefix_of(positions)[0], planes.flatten(0, 1)])[None]

    fitted.tensors["pos_embed"] = fitted.tensors["pos_embed"].then(change, (1, model.tokens.count, model.embed_dim))
    old, new = (
        "x".join(map(str, grid[max(steps, old_steps) == 1 :]))
        for grid in (weights.position_grid, model.tokens.patch_grid)
    )
    fitted.changes["pos_embed"] = f"positions resized from {old} to {new}"
