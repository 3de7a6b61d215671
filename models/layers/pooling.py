"""From tokens to one vector a sample."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, Place, Use
from ..tokens import TokenLayout
from .branch import Branch
from .linear import InputSplitLinear, OutputSplitLinear
from .mlp import ViTMLP2D
from .norm import LayerNorm2D


def pool(tokens: Tensor, kind: str, layout: TokenLayout, include_prefix: bool) -> Tensor:
    """[samples, width], or for `token_avg` [samples, 2, width]. Each channel stands alone, so a slice will do."""
    if kind == "token":
        return tokens[:, 0]
    pooled = tokens if include_prefix else layout.patches_of(tokens)
    if kind == "token_avg":
        return torch.stack([tokens[:, 0], pooled.mean(1)], dim=1)
    if kind == "avgmax":
        return (pooled.amax(1) + pooled.mean(1)) / 2
    return pooled.amax(1) if kind == "max" else pooled.mean(1)


class AttentionPool(PartitionedLayer):
    """timm's `AttentionPoolLatent`: one learnt query asks all tokens, and an MLP follows.

    Takes [samples, tokens, this column's width] and gives [samples, this column's width].
    """

    def __init__(self, heads: int, mlp_ratio: float, act_layer: str, norm: LayerNorm2D, *, grid: Grid) -> None:
        super().__init__(grid)
        self.dim = dim = norm.dim
        self.local_heads, self.head_dim = len(self.columns.span(heads)), dim // heads
        self.declare("latent", Declaration(Layout.along_width(1, 1, dim), Init("normal", dim**-0.5), Use.WHOLE))
        self.q = OutputSplitLinear((dim,), dim, grid=grid, heads=heads, packs=1)
        self.kv = OutputSplitLinear((dim,), 2 * dim, grid=grid, heads=heads, packs=2)
        self.proj = InputSplitLinear(dim, dim, grid=grid, heads=heads)
        self.norm = norm.for_whole_width()
        self.mlp = ViTMLP2D(dim, mlp_ratio, grid=grid, act_layer=act_layer)

    def forward(self, x: Tensor, place: Place) -> Tensor:
        pooled = Branch(self, self.dim, None, self.kv, self._attend, self.proj, mixes_tokens=True).run(x, parts=1)
        return (pooled + self.mlp(pooled, place, self.norm))[:, 0]

    def _attend(self, kv: Tensor, part: int) -> Tensor:
        query = self.q(self.local("latent").view(1, self.dim)).view(1, self.local_heads, 1, self.head_dim)
        query = query.expand(len(kv), -1, -1, -1)
        key, value = kv.unflatten(-1, (self.local_heads, 2, self.head_dim)).transpose(1, 2).unbind(3)
        # The fused kernels reject empty input. The sum has no element either, and gives every weight a gradient.
        mixed = F.scaled_dot_product_attention(query, key, value) if kv.numel() else query + key[:, :, :1]
        return mixed.transpose(1, 2).flatten(2)
