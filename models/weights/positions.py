"""Learnt positions: which grid they are for, whether prefix tokens have any, and fitting them to another model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..architecture import Architecture
from ..tokens import resized_positions
from ..vit import VisionTransformer2D
from .contents import LazyTensor, Weights

_PREFIX_TOKENS = ("cls_token", "reg_token")


def find_position_grid(weights: Weights, size: int | Sequence[int] | None) -> None:
    """Leaves it open if the number of positions fits no grid, or several. That of the image's `size` wins."""
    tensors, facts = weights.tensors, weights.facts
    if "pos_embed" not in tensors or len(tensors["pos_embed"].shape) != 3 or "patch_size" not in facts:
        return
    count, prefix = tensors["pos_embed"].shape[1], _prefix_tokens(tensors)
    # DINOv2 gives its class token a position, and its registers none.
    with_positions = {0, prefix, int("cls_token" in tensors)} if prefix else {0, 1}
    fitting = [(rows, (math.isqrt(count - rows),) * 2) for rows in with_positions if count > rows]
    if size is not None:
        sides = (size, size) if isinstance(size, int) else size
        stated = tuple(side // facts["patch_size"] for side in sides)
        if count - math.prod(stated) in with_positions:
            fitting = [(count - math.prod(stated), stated)]
    fitting = [(rows, plane) for rows, plane in fitting if rows + math.prod(plane) == count]
    if len(fitting) > 1 and "no_embed_class" in facts:
        fitting = [(rows, plane) for rows, plane in fitting if (rows < prefix) == facts["no_embed_class"]]
    if len(fitting) != 1:
        return
    rows, (height, width) = fitting[0]
    weights.position_grid = (1, height, width)
    if 0 < rows < prefix:
        move_into_prefix_tokens(tensors, rows)
        rows = 0
    facts["no_embed_class"] = rows < prefix


def move_into_prefix_tokens(tensors: dict[str, LazyTensor], rows: int) -> None:
    """Adds the first positions to the tokens that they belong to, which gives the same function."""
    positions, start = tensors["pos_embed"], 0

    def add(start: int, tokens: Tensor) -> Tensor:
        return _precise(tokens) + positions.load()[:, start : start + tokens.shape[1]]

    for name in _PREFIX_TOKENS:
        if name in tensors and start < rows:
            tensors[name] = tensors[name].then(partial(add, start))
            start += tensors[name].shape[1]
    shape = (1, positions.shape[1] - rows, positions.shape[2])
    tensors["pos_embed"] = positions.then(lambda values: values[:, rows:], shape)


def fit_positions(tensors: dict[str, LazyTensor], weights: Weights, model: Architecture) -> str | None:
    """Returns what was done to them, if it changes the function."""
    assert weights.position_grid is not None
    old, new = weights.position_grid, model.tokens.patch_grid
    rows, wanted = tensors["pos_embed"].shape[1] - math.prod(old), 0 if model.no_embed_class else model.tokens.prefix
    if wanted and not rows:
        tensors["pos_embed"], rows = _with_zeros_first(tensors["pos_embed"], wanted), wanted
    elif rows and not wanted:
        move_into_prefix_tokens(tensors, rows)
        rows = 0
    if old == new:
        return None
    antialias = model.interpolate_antialias and weights.facts.get("interpolate_antialias", True)
    resize = partial(resized_positions, old=old, new=new, antialias=antialias, offset=model.interpolate_offset)
    tensors["pos_embed"] = tensors["pos_embed"].then(resize, (1, rows + math.prod(new), tensors["pos_embed"].shape[2]))
    is_video = max(old[0], new[0]) > 1
    before, after = ("x".join(map(str, grid if is_video else grid[1:])) for grid in (old, new))
    return f"positions resized from {before} to {after}"


def adopt_interpolation(model: nn.Module, weights: Weights) -> None:
    """Makes a ViT that was built without knowing the weights resize positions as their own library does."""
    if not isinstance(model, VisionTransformer2D):
        return
    for name in ("interpolate_antialias", "interpolate_offset"):
        default = getattr(Architecture, name)
        if getattr(model.architecture, name) == default and name in weights.facts:
            model.architecture = replace(model.architecture, **{name: weights.facts[name]})
            setattr(model.token_fuser, name, weights.facts[name])


def _prefix_tokens(tensors: dict[str, LazyTensor]) -> int:
    return sum(tensors[name].shape[1] for name in _PREFIX_TOKENS if name in tensors)


def _with_zeros_first(positions: LazyTensor, rows: int) -> LazyTensor:
    shape = (1, rows + positions.shape[1], positions.shape[2])
    return positions.then(lambda values: F.pad(values, (0, 0, rows, 0)), shape)


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
