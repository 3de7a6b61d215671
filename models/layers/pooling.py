"""From tokens to one vector a sample."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, RngKey, SequenceShards, Use
from .attention import first_tokens, without_attention
from .branch import Branch
from .linear import ColumnParallelLinear, RowParallelLinear
from .mlp import ViTMLP2D
from .norm import LayerNorm2D
from .sequence_parallel import attend_across


def pool(tokens: Tensor, kind: str, spread: SequenceShards, left_out: int) -> Tensor:
    """[samples, width], or for `token_avg` [samples, 2, width]. Each channel stands alone, so a slice will do.

    `tokens` are this row's of the `spread`, whose first few are `left_out` of a mean or maximum.
    """
    if kind == "token":
        return first_token(tokens, spread)
    pooled, rest = _after(tokens, spread, left_out)
    if kind == "max":
        return _maximum(pooled, rest)
    mean = pooled.mean(1) if spread.axis.size == 1 else spread.axis.all_reduce(pooled.sum(1) / sum(rest.counts))
    if kind == "token_avg":
        return torch.stack([first_token(tokens, spread), mean], dim=1)
    return (_maximum(pooled, rest) + mean) / 2 if kind == "avgmax" else mean


def first_token(tokens: Tensor, spread: SequenceShards) -> Tensor:
    """On every row of the spread."""
    return tokens[:, 0] if spread.axis.size == 1 else spread.axis.all_reduce(tokens[:, : first_tokens(spread)].sum(1))


def _maximum(tokens: Tensor, spread: SequenceShards) -> Tensor:
    own = tokens.amax(1) if tokens.shape[1] else tokens.sum(1) - math.inf
    return spread.axis.all_gather(own[:, None], spread.axis.size, dim=1).amax(1)


def _after(tokens: Tensor, spread: SequenceShards, left_out: int) -> tuple[Tensor, SequenceShards]:
    rest = spread.within(left_out)
    return tokens[:, tokens.shape[1] - len(rest.own) :], rest


class AttentionPool(PartitionedLayer):
    """timm's `AttentionPoolLatent`: one learnt query asks all tokens, and an MLP follows.

    Takes [samples, tokens, this column's width] and gives [samples, this column's width].
    """

    def __init__(self, heads: int, mlp_ratio: float, act_layer: str, norm: LayerNorm2D, *, grid: Grid) -> None:
        super().__init__(grid)
        self.dim = dim = norm.dim
        self.local_heads, self.head_dim = len(self.columns.span(heads)), dim // heads
        self.declare("latent", Declaration(Layout.along_width(1, 1, dim), Init("normal", dim**-0.5), Use.WHOLE))
        self.q = ColumnParallelLinear((dim,), dim, grid=grid, heads=heads, packs=1)
        self.kv = ColumnParallelLinear((dim,), 2 * dim, grid=grid, heads=heads, packs=2)
        self.proj = RowParallelLinear(dim, dim, grid=grid, heads=heads)
        self.norm = norm.for_whole_width()
        self.mlp = ViTMLP2D(dim, mlp_ratio, grid=grid, act_layer=act_layer)

    def forward(self, x: Tensor, place: RngKey, spread: SequenceShards, left_out: int) -> Tensor:
        """The query stands where the sequence's first token does."""
        x, asked = _after(x, spread, left_out)
        attend = partial(self._attend, spread.within(0, 1), asked)
        pooled = Branch(self, self.dim, None, self.kv, attend, self.proj, mixes_tokens=True).run(x, parts=1)
        return first_token(pooled + self.mlp(pooled, place, self.norm), spread)

    def _attend(self, asking: SequenceShards, asked: SequenceShards, kv: Tensor, part: int) -> Tensor:
        query = self.q(self.local("latent").view(1, self.dim)).view(1, self.local_heads, 1, self.head_dim)
        query = query.expand(kv.shape[0], -1, -1, -1)[:, :, : len(asking.own)]
        key, value = kv.unflatten(-1, (self.local_heads, 2, self.head_dim)).transpose(1, 2).unbind(3)
        if asked.axis.size == 1 or not len(kv) or not self.local_heads:
            return _core(query, key, value).transpose(1, 2).flatten(2)
        return attend_across(query, key, value, asking, asked, _core, parts=1)


def _core(query: Tensor, key: Tensor, value: Tensor, part: int = 0) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value) if query.numel() else without_attention(query, key)
