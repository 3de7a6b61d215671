"""Reading an architecture off the names and shapes of its tensors."""

import math
import re
from typing import Any

import torch.nn.functional as F

from ..errors import InputError
from .contents import Weights


def usual_heads(width: int) -> int | None:
    """The number of heads that published ViTs of this width have."""
    return {1280: 16, 1408: 16, 1664: 16}.get(width) or (width // 64 if width % 64 == 0 else None)


def complete(weights: Weights) -> None:
    """Adds to `weights.facts` what the tensors show. A file that lacks a tensor leaves that fact open."""
    tensors = weights.tensors
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    blocks = {int(found[1]) for name in tensors if (found := re.match(r"blocks\.(\d+)\.", name))}
    seen: dict[str, Any] = {
        "depth": max(blocks, default=0) + 1,
        "num_classes": shapes.get("head.weight", (0,))[0],
        "qkv_bias": any(name.endswith("attn.qkv.bias") for name in tensors),
        "pre_norm": "norm_pre.weight" in tensors,
        "init_values": 1.0 if any(name.endswith("ls1.gamma") for name in tensors) else None,
        "global_pool": "avg" if "fc_norm.weight" in tensors else "token",
        "projection_dim": shapes.get("projection.weight", (None,))[0],
    }
    if kernel := shapes.get("patch_embed.proj.weight"):
        if len(kernel) not in (4, 5) or kernel[-1] != kernel[-2]:
            raise InputError(f"{weights.origin}: a patch embedding of shape {list(kernel)} is not a ViT's")
        seen |= {"embed_dim": kernel[0], "in_chans": kernel[1], "patch_size": kernel[-1]}
    if fc1 := shapes.get("blocks.0.mlp.fc1.weight"):
        ratio = fc1[0] / fc1[-1]
        seen["mlp_ratio"] = ratio if int(fc1[-1] * ratio) == fc1[0] else math.nextafter(ratio, math.inf)
    weights.facts = facts = seen | weights.facts
    if "pos_embed" in tensors and "patch_size" in facts and weights.position_grid is None:
        _find_position_grid(weights)
        if weights.position_grid is not None:
            facts.setdefault("img_size", weights.position_grid[1] * facts["patch_size"])
    if weights.class_names is not None and len(weights.class_names) != facts["num_classes"] and not weights.beside:
        weights.class_names = None


def _find_position_grid(weights: Weights) -> None:
    positions = weights.tensors["pos_embed"]
    if len(positions.shape) != 3:
        return
    count = positions.shape[1]
    size = weights.facts.get("img_size")
    grids = [tuple(side // weights.facts["patch_size"] for side in size)] if isinstance(size, tuple) else []
    for height, width in [*grids, (math.isqrt(count),) * 2]:
        if count - height * width in (0, 1):
            weights.position_grid = (1, height, width)
            if count == height * width and "cls_token" in weights.tensors:
                # DeiT III adds no position to its class token, which is the same as adding zeros.
                shape = (1, count + 1, positions.shape[2])
                weights.tensors["pos_embed"] = positions.then(lambda values: F.pad(values, (0, 0, 1, 0)), shape)
                weights.notes.append("the class token has no position here, so it gets one of zeros")
            return
