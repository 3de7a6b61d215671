"""Reads the checkpoints of ColossalAI's 2021 ViT: one file per rank of a q x q grid."""

import math

import torch
from torch import Tensor

from ...errors import InputError
from ..contents import LazyTensor, Source, Weights
from .keys import rename_key

_HEAD_WIDTH = 64  # in all of its named models
_TABLE = {
    "token_fuser.cls_token": "cls_token",
    "token_fuser.pos_embed": "pos_embed",
    "blocks.#.attn.query_key_value": "blocks.#.attn.qkv",
    "blocks.#.attn.dense": "blocks.#.attn.proj",
    "blocks.#.mlp.dense_1": "blocks.#.mlp.fc1",
    "blocks.#.mlp.dense_2": "blocks.#.mlp.fc2",
    "head.linear": "head",
}


def from_colossalai(source: Source) -> Weights | None:
    keys = [name.removeprefix("0/") for name in source.tensors if name.startswith("0/")]
    if not any("query_key_value" in key for key in keys):
        return None
    side = math.isqrt(len({name.partition("/")[0] for name in source.tensors}))
    weights = Weights("ColossalAI 2D", {}, {"act_layer": "gelu", "global_pool": "token", "rope_type": "none"})
    table = _layer_table(keys)
    for key in keys:
        name = rename_key(rename_key(key, table.items()), _TABLE.items())
        name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
        shards = [[source.tensors[f"{row * side + column}/{key}"] for column in range(side)] for row in range(side)]
        if name in ("cls_token", "pos_embed"):
            weights.tensors[name] = LazyTensor.cat(shards[0], -1)
            copies = [LazyTensor.cat(row, -1) for row in shards[1:]]
            if any(not torch.equal(copy.load(), weights.tensors[name].load()) for copy in copies):
                weights.notes.append(f"warning: the rows' copies of {name} have drifted apart; row 0's is used")
        elif len(shards[0][0].shape) == 2:
            matrix = LazyTensor.cat([LazyTensor.cat(row, 1) for row in shards], 0)  # [in, out]
            weights.tensors[name] = matrix.map(torch.t, matrix.shape[::-1])
        else:
            weights.tensors[name] = LazyTensor.cat(shards[0], 0)
    width = weights.tensors["cls_token"].shape[-1]
    if weights.tensors["blocks.0.attn.proj.weight"].shape != (width, width):
        raise InputError(f"{source.origin}: the files are not the {side * side} ranks of a 2D grid")
    if width % _HEAD_WIDTH == 0:
        weights.assumed["num_heads"] = width // _HEAD_WIDTH
    heads = source.num_heads or weights.assumed.get("num_heads", 1)

    def reorder_qkv(rows: Tensor) -> Tensor:
        # [heads, qkv, head_dim] to [qkv, heads, head_dim]
        return rows.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)

    for name in [name for name in weights.tensors if ".attn.qkv." in name]:
        weights.tensors[name] = weights.tensors[name].map(reorder_qkv)
    return weights


def _layer_table(keys: list[str]) -> dict[str, str]:
    """Returns names for the layers of `VisionTransformerFromConfig`, which only numbers them."""
    last = max((int(key.split(".")[1]) for key in keys if key.startswith("layers.")), default=0)
    table = {
        "layers.0": "patch_embed",
        "layers.2": "token_fuser",
        f"layers.{last - 1}": "norm",
        f"layers.{last}": "head",
    }
    return table | {f"layers.{index}": f"blocks.{index - 3}" for index in range(3, last - 1)}
