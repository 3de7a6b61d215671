"""Learnt position embeddings: finds the grid that they are for, and fits them to another model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from ..architecture import Architecture
from ..tokens import resized_positions
from ..vit import VisionTransformer2D
from .contents import LazyTensor, Weights, at_least_fp32

_PREFIX_TOKENS = ("cls_token", "reg_token")


def find_position_grid(weights: Weights, img_size: int | Sequence[int] | None) -> None:
    """Sets `weights.position_grid`, unless the number of positions fits no grid or several. That of `img_size` wins."""
    tensors = weights.tensors
    known = weights.known_fields
    if "pos_embed" not in tensors or len(tensors["pos_embed"].shape) != 3 or "patch_size" not in known:
        return
    count = tensors["pos_embed"].shape[1]
    prefix_tokens = sum(tensors[name].shape[1] for name in _PREFIX_TOKENS if name in tensors)
    # How many of the positions may belong to prefix tokens. DINOv2 gives its class token one, and its registers none.
    prefix_counts = {0, prefix_tokens, int("cls_token" in tensors)} if prefix_tokens else {0, 1}

    # A candidate is the number of prefix positions, and the patches' (height, width).
    candidates = [(rows, (math.isqrt(count - rows),) * 2) for rows in prefix_counts if count > rows]
    if img_size is not None:
        sides = (img_size, img_size) if isinstance(img_size, int) else img_size
        stated = tuple(side // known["patch_size"] for side in sides)
        if count - math.prod(stated) in prefix_counts:
            candidates = [(count - math.prod(stated), stated)]
    candidates = [(rows, grid) for rows, grid in candidates if rows + math.prod(grid) == count]
    if len(candidates) > 1 and "no_embed_class" in known:
        candidates = [(rows, grid) for rows, grid in candidates if (rows < prefix_tokens) == known["no_embed_class"]]
    if len(candidates) != 1:
        return

    prefix_positions, (height, width) = candidates[0]
    weights.position_grid = (1, height, width)
    known["no_embed_class"] = prefix_positions < prefix_tokens
    if 0 < prefix_positions < prefix_tokens:
        _fold_into_prefix_tokens(tensors, prefix_positions)


def fit_positions(tensors: dict[str, LazyTensor], weights: Weights, model: Architecture) -> str | None:
    """Fits `tensors["pos_embed"]` to the model. Returns what was done, if that changes the function."""
    assert weights.position_grid is not None
    old_grid = weights.position_grid
    new_grid = model.tokens.patch_grid
    count = tensors["pos_embed"].shape[1]
    width = tensors["pos_embed"].shape[-1]
    prefix_positions = count - math.prod(old_grid)
    wanted = 0 if model.no_embed_class else model.tokens.prefix
    if wanted and not prefix_positions:
        prepend_zeros = partial(F.pad, pad=(0, 0, wanted, 0))
        tensors["pos_embed"] = tensors["pos_embed"].map(prepend_zeros, (1, wanted + count, width))
        prefix_positions = wanted
    elif prefix_positions and not wanted:
        _fold_into_prefix_tokens(tensors, prefix_positions)
        prefix_positions = 0
    if old_grid == new_grid:
        return None

    antialias = model.interpolate_antialias and weights.known_fields.get("interpolate_antialias", True)
    resize = partial(
        resized_positions, old=old_grid, new=new_grid, antialias=antialias, offset=model.interpolate_offset
    )
    tensors["pos_embed"] = tensors["pos_embed"].map(resize, (1, prefix_positions + math.prod(new_grid), width))
    is_video = max(old_grid[0], new_grid[0]) > 1

    def spelled(grid: Sequence[int]) -> str:
        return "x".join(map(str, grid if is_video else grid[1:]))

    return f"positions resized from {spelled(old_grid)} to {spelled(new_grid)}"


def adopt_interpolation(model: nn.Module, weights: Weights) -> None:
    """Makes a ViT that was built without knowing the weights resize positions as their own library does."""
    if not isinstance(model, VisionTransformer2D):
        return
    for name in ("interpolate_antialias", "interpolate_offset"):
        default = getattr(Architecture, name)
        if getattr(model.architecture, name) == default and name in weights.known_fields:
            model.architecture = replace(model.architecture, **{name: weights.known_fields[name]})
            setattr(model.token_fuser, name, weights.known_fields[name])


def _fold_into_prefix_tokens(tensors: dict[str, LazyTensor], count: int) -> None:
    """Adds the first `count` positions to their tokens and removes them, which gives the same function."""
    positions = tensors["pos_embed"]

    def add_positions(start: int, tokens: Tensor) -> Tensor:
        return at_least_fp32(tokens) + positions.load()[:, start : start + tokens.shape[1]]

    start = 0
    for name in _PREFIX_TOKENS:
        if name in tensors and start < count:
            tensors[name] = tensors[name].map(partial(add_positions, start))
            start += tensors[name].shape[1]
    shape = (1, positions.shape[1] - count, positions.shape[2])
    tensors["pos_embed"] = positions.map(lambda values: values[:, count:], shape)
