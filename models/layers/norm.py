"""Normalising and scaling along a width that is spread over the columns."""

from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, Use


class LayerNorm2D(PartitionedLayer):
    """Takes and gives [..., this column's width].

    Attention and the MLP gather the width anyway. They call their norm on that, and get the whole width back.
    """

    def __init__(self, dim: int, eps: float = 1e-6, *, grid: Grid) -> None:
        super().__init__(grid)
        self.dim, self.eps = dim, eps
        self.declare("weight", Declaration(Layout.along_width(dim), Init("constant", 1.0)))
        self.declare("bias", Declaration(Layout.along_width(dim)))

    def for_whole_width(self) -> Self:
        """Has the weights gathered with those of all such norms of the unit, not at each call."""
        self.declarations = {name: replace(found, use=Use.WHOLE) for name, found in self.declarations.items()}
        return self

    @property
    def takes_whole_width(self) -> bool:
        """A subclass's own `forward` is written for a column's slice, and gets that."""
        return type(self).forward is LayerNorm2D.forward and self._is_whole(self.dim)

    def forward(self, x: Tensor) -> Tensor:
        whole = self._is_whole(x.shape[-1])
        weight, bias = self._vector("weight", whole), self._vector("bias", whole)
        if not whole and x.ndim == 2:
            return self._normalise_pooled(x, weight, bias)
        if not whole or x.dtype != weight.dtype:
            return self._normalise_precisely(x, weight, bias, whole)
        # The kernel accumulates in fp32 by itself; autocast on a GPU would also keep an fp32 copy of its input.
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            with torch.autocast("cuda", enabled=False):
                return F.layer_norm(x, (self.dim,), weight, bias, self.eps)
        return F.layer_norm(x, (self.dim,), weight, bias, self.eps)

    def _is_whole(self, width: int) -> bool:
        return self.columns.size == 1 or width > self.columns.longest(self.dim)

    def _vector(self, name: str, whole: bool) -> Tensor:
        vector, arrives_whole = self.local(name).flatten(), self.declarations[name].use is Use.WHOLE
        if whole:
            return vector if arrives_whole else self.columns.gather(vector, self.dim)
        return self.columns.part(vector) if arrives_whole else vector

    def _normalise_pooled(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """One row a sample is so little that gathering it, with the weights as two more rows, is the least work."""
        rows = torch.cat([x.to(torch.promote_types(x.dtype, torch.float32)), weight[None], bias[None]])
        whole = self.columns.gather(rows, self.dim)
        return self.columns.part(F.layer_norm(whole[:-2], (self.dim,), whole[-2], whole[-1], self.eps)).to(x.dtype)

    def _normalise_precisely(self, x: Tensor, weight: Tensor, bias: Tensor, whole: bool) -> Tensor:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        weight, bias = weight.to(precise.dtype), bias.to(precise.dtype)
        if whole:
            return F.layer_norm(precise, (self.dim,), weight, bias, self.eps).to(x.dtype)
        # Columns exchange their own mean and spread about it. E[x²] - E[x]² would cancel for a large mean.
        own_mean = precise.sum(-1, keepdim=True) / max(x.shape[-1], 1)
        own_spread = (precise - own_mean).square().sum(-1, keepdim=True)
        statistics = self.columns.gather(torch.stack([own_mean, own_spread]), self.columns.size)
        means, spreads = statistics.unbind()  # each [..., columns]
        longest = self.columns.longest(self.dim)
        starts = longest * torch.arange(self.columns.size, device=x.device, dtype=precise.dtype)
        widths = (self.dim - starts).clamp(0, longest)
        mean = (means * widths).sum(-1, keepdim=True) / self.dim
        variance = (spreads + widths * (means - mean).square()).sum(-1, keepdim=True) / self.dim
        return ((precise - mean) * (variance + self.eps).rsqrt() * weight + bias).to(x.dtype)


class LayerScale2D(PartitionedLayer):
    def __init__(self, dim: int, init_values: float, *, grid: Grid) -> None:
        super().__init__(grid)
        self.declare("gamma", Declaration(Layout.along_width(dim), Init("constant", init_values)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.local("gamma").squeeze(0)
