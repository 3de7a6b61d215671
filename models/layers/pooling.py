"""From tokens to one vector per sample."""

import math
from functools import partial

import torch
from torch import Tensor

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, RngKey, SequenceShards, Use
from .attention import scaled_dot_product
from .branch import Branch
from .linear import ColumnParallelLinear, RowParallelLinear
from .mlp import ViTMLP2D
from .norm import LayerNorm2D
from .sequence_parallel import first_token_slice, sequence_parallel_attention


def pool(tokens: Tensor, kind: str, shards: SequenceShards, skipped: int) -> Tensor:
    """Returns [samples, width], or for `token_avg` [samples, 2, width]. The width may be a column's slice.

    `tokens` are this row's shard of the sequence. A mean or maximum leaves out the sequence's first `skipped` tokens.
    """
    if kind == "token":
        return _first_token(tokens, shards)
    pooled, pooled_shards = skip_tokens(tokens, shards, skipped)
    if kind == "max":
        return _maximum(pooled, pooled_shards)
    mean = _mean(pooled, pooled_shards)
    if kind == "token_avg":
        return torch.stack([_first_token(tokens, shards), mean], dim=1)
    if kind == "avgmax":
        return (_maximum(pooled, pooled_shards) + mean) / 2
    return mean


def skip_tokens(tokens: Tensor, shards: SequenceShards, count: int) -> tuple[Tensor, SequenceShards]:
    """Returns this row's tokens without the sequence's first `count`, and the shards of the rest."""
    rest = shards.within(count)
    return tokens[:, tokens.shape[1] - len(rest.own) :], rest


def _first_token(tokens: Tensor, shards: SequenceShards) -> Tensor:
    """Returns the sequence's first token, on every row."""
    if shards.axis.size == 1:
        return tokens[:, 0]
    return shards.axis.all_reduce(tokens[:, first_token_slice(shards)].sum(1))


def _mean(tokens: Tensor, shards: SequenceShards) -> Tensor:
    if shards.axis.size == 1:
        return tokens.mean(1)
    return shards.axis.all_reduce(tokens.sum(1) / sum(shards.counts))


def _maximum(tokens: Tensor, shards: SequenceShards) -> Tensor:
    # A row without tokens sums them, so that its result stays in the autograd graph.
    local = tokens.amax(1) if tokens.shape[1] else tokens.sum(1) - math.inf
    return shards.axis.all_gather(local[:, None], shards.axis.size, dim=1).amax(1)


class AttentionPool(PartitionedLayer):
    """timm's `AttentionPoolLatent`: one learnt query attends to all tokens, and an MLP follows.

    Takes [samples, tokens, this column's width] and returns [samples, this column's width].
    """

    def __init__(self, heads: int, mlp_ratio: float, act_layer: str, norm: LayerNorm2D, *, grid: Grid) -> None:
        super().__init__(grid)
        dim = norm.dim
        self.dim = dim
        self.local_heads = len(self.columns.span(heads))
        self.head_dim = dim // heads
        self.declare("latent", Declaration(Layout.along_width(1, 1, dim), Init("normal", dim**-0.5), Use.WHOLE))
        self.q = ColumnParallelLinear((dim,), dim, grid=grid, heads=heads, packs=1)
        self.kv = ColumnParallelLinear((dim,), 2 * dim, grid=grid, heads=heads, packs=2)
        self.proj = RowParallelLinear(dim, dim, grid=grid, heads=heads)
        self.norm = norm.for_whole_width()
        self.mlp = ViTMLP2D(dim, mlp_ratio, grid=grid, act_layer=act_layer)

    def forward(self, x: Tensor, place: RngKey, shards: SequenceShards, skipped: int) -> Tensor:
        """Pools all but the first `skipped` tokens. The query belongs to the row that has the first token."""
        x, kv_shards = skip_tokens(x, shards, skipped)
        attend = partial(self._attend, shards.within(0, 1), kv_shards)
        pooled = Branch(self, self.dim, None, self.kv, attend, self.proj, mixes_tokens=True).run(x, parts=1)
        return _first_token(pooled + self.mlp(pooled, place, self.norm), shards)

    def _attend(self, q_shards: SequenceShards, kv_shards: SequenceShards, kv: Tensor, part: int) -> Tensor:
        query = self.q(self.local("latent").view(1, self.dim)).view(1, self.local_heads, 1, self.head_dim)
        query = query.expand(kv.shape[0], -1, -1, -1)[:, :, : len(q_shards.own)]
        key, value = kv.unflatten(-1, (self.local_heads, 2, self.head_dim)).transpose(1, 2).unbind(3)
        if kv_shards.axis.size == 1 or not len(kv) or not self.local_heads:
            return scaled_dot_product(query, key, value).transpose(1, 2).flatten(2)
        return sequence_parallel_attention(query, key, value, q_shards, kv_shards, _kernel, parts=1)


def _kernel(query: Tensor, key: Tensor, value: Tensor, head_part: int) -> Tensor:
    return scaled_dot_product(query, key, value)
