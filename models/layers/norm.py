"""Normalising and scaling along a width that is spread over the columns."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..parallel.grid import Grid
from ..parallel.layout import Init, Layout
from ..parallel.partitioned import PartitionedLayer, compute_dtype


class LayerNorm2D(PartitionedLayer):
    """Takes and gives this column's slice of the width."""

    weight: Tensor
    bias: Tensor

    def __init__(self, dim: int, eps: float = 1e-6, *, grid: Grid) -> None:
        super().__init__(grid)
        self.dim, self.eps = dim, eps
        self.declare("weight", Layout.along_width(dim), Init("constant", 1.0))
        self.declare("bias", Layout.along_width(dim), Init())

    def forward(self, x: Tensor) -> Tensor:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        weight, bias = self.weight[0].to(precise.dtype), self.bias[0].to(precise.dtype)
        if self.columns.size == 1:
            return F.layer_norm(precise, (self.dim,), weight, bias, self.eps).to(x.dtype)
        # Columns exchange their own mean and spread about it. E[x²] - E[x]² would cancel for a large mean.
        own_mean = precise.sum(-1, keepdim=True) / max(x.shape[-1], 1)
        own_spread = (precise - own_mean).square().sum(-1, keepdim=True)
        statistics = self.columns.gather(torch.stack([own_mean, own_spread]), self.columns.size)
        means, spreads = statistics.unbind()  # each [..., columns]
        widths = torch.tensor([len(self.columns.span(self.dim, column)) for column in range(self.columns.size)])
        widths = widths.to(x.device, precise.dtype, non_blocking=True)
        mean = (means * widths).sum(-1, keepdim=True) / self.dim
        variance = (spreads + widths * (means - mean).square()).sum(-1, keepdim=True) / self.dim
        return ((precise - mean) * (variance + self.eps).rsqrt() * weight + bias).to(x.dtype)


class LayerScale2D(PartitionedLayer):
    gamma: Tensor

    def __init__(self, dim: int, init_values: float, *, grid: Grid) -> None:
        super().__init__(grid)
        self.declare("gamma", Layout.along_width(dim), Init("constant", init_values))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma[0]


def with_whole_width(
    layer: PartitionedLayer, x: Tensor, dim: int, norm: LayerNorm2D | None, use: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns `use(norm(x))` for the whole width of `x`, in one collective.

    The norm's two parameter slices travel as two more tokens. A layer that saves memory keeps only its slice of `x`
    and gathers again in the backward pass; recomputation stops before it would repeat the last matrix product.
    """
    columns = layer.columns
    affine = None if norm is None else (norm.weight, norm.bias, norm.eps)

    def run(x: Tensor) -> Tensor:
        x = x.to(compute_dtype(x))
        if affine is None:
            return use(columns.gather(x, dim))
        weight, bias, eps = affine
        if columns.size > 1:
            tokens = x.flatten(0, -2)
            whole, weight, bias = columns.gather(torch.cat([tokens, weight, bias]), dim).split([len(tokens), 1, 1])
            x = whole.view(*x.shape[:-1], dim)
        # The kernel accumulates in fp32 by itself; autocast on a GPU would also keep an fp32 copy of its input.
        with torch.autocast(x.device.type, enabled=False):
            x = F.layer_norm(x, (dim,), weight[0], bias[0], eps)
        return use(x)

    if layer.saves_memory and torch.is_grad_enabled():
        return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
    return run(x)
