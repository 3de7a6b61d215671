"""LayerNorm, RMSNorm and LayerScale, for a width that is split over the columns."""

from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, Use


class Norm(PartitionedLayer):
    """LayerNorm if it is `centred`, or else RMSNorm, which has no bias. Columns get whole `groups` of the width."""

    def __init__(self, dim: int, eps: float, grid: Grid, centred: bool, groups: int | None = None) -> None:
        super().__init__(grid)
        self.dim = dim
        self.eps = eps
        self.centred = centred
        self.groups = groups or dim
        layout = Layout.along_width(dim) if groups is None else Layout((dim,), (1, groups, dim // groups), (0, 1, 2))
        self.declare("weight", Declaration(layout, Init("constant", 1.0)))
        if centred:
            self.declare("bias", Declaration(layout))

    def _normalise_slice(self, x: Tensor, vectors: list[Tensor]) -> Tensor:
        """Normalises a column's slice by all-gathered statistics. `vectors` are its weight, and its bias if any."""
        precise = at_least_fp32(x)
        if self.centred:
            mean, variance = self._mean_and_variance(precise)
            return ((precise - mean) * (variance + self.eps).rsqrt() * vectors[0] + vectors[1]).to(x.dtype)
        squares = self.columns.all_gather(precise.square().sum(-1, keepdim=True), self.columns.size)
        return (precise * (squares.sum(-1, keepdim=True) / self.dim + self.eps).rsqrt() * vectors[0]).to(x.dtype)

    def _mean_and_variance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Combines the columns' own means and squared deviations. E[x²] - E[x]² would cancel for a large mean."""
        own_mean = x.sum(-1, keepdim=True) / max(x.shape[-1], 1)
        own_deviation = (x - own_mean).square().sum(-1, keepdim=True)
        statistics = self.columns.all_gather(torch.stack([own_mean, own_deviation]), self.columns.size)
        means, deviations = statistics.unbind()  # each [..., columns]
        longest = self.columns.longest(self.groups) * (self.dim // self.groups)
        starts = longest * torch.arange(self.columns.size, device=x.device, dtype=x.dtype)
        widths = (self.dim - starts).clamp(0, longest)
        mean = (means * widths).sum(-1, keepdim=True) / self.dim
        return mean, (deviations + widths * (means - mean).square()).sum(-1, keepdim=True) / self.dim

    def _normalise_whole(self, x: Tensor, vectors: list[Tensor]) -> Tensor:
        if x.dtype != vectors[0].dtype:
            precise = at_least_fp32(x)
            return self._kernel(precise, [vector.to(precise.dtype) for vector in vectors]).to(x.dtype)
        # The kernel accumulates in fp32 by itself; autocast on a GPU would also keep an fp32 copy of its input.
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            with torch.autocast("cuda", enabled=False):
                return self._kernel(x, vectors)
        return self._kernel(x, vectors)

    def _kernel(self, x: Tensor, vectors: list[Tensor]) -> Tensor:
        if self.centred:
            return F.layer_norm(x, (self.dim,), vectors[0], vectors[1], self.eps)
        return F.rms_norm(x, (self.dim,), vectors[0], self.eps)


class LayerNorm2D(Norm):
    """Takes and returns [..., this column's width]. With `centred=False` it is RMSNorm.

    Attention and the MLP all-gather the width anyway. They call their norm on that, and get the whole width back.
    """

    def __init__(self, dim: int, eps: float = 1e-6, *, grid: Grid, centred: bool = True) -> None:
        super().__init__(dim, eps, grid, centred)

    def for_whole_width(self) -> Self:
        """Has the weights all-gathered once with those of the FSDP group's other norms, and not at each call."""
        self.declarations = {name: replace(found, use=Use.WHOLE) for name, found in self.declarations.items()}
        return self

    @property
    def takes_whole_width(self) -> bool:
        """Whether it can run after a branch's all-gather. A subclass's own `forward` expects a column's slice."""
        return type(self).forward is LayerNorm2D.forward and self._is_whole(self.dim)

    def forward(self, x: Tensor) -> Tensor:
        whole = self._is_whole(x.shape[-1])
        vectors = [self._vector("weight", whole)]
        if self.centred:
            vectors.append(self._vector("bias", whole))
        if whole:
            return self._normalise_whole(x, vectors)
        if x.ndim == 2:
            return self._normalise_pooled(x, vectors)
        return self._normalise_slice(x, vectors)

    def _is_whole(self, width: int) -> bool:
        return self.columns.size == 1 or width > self.columns.longest(self.dim)

    def _vector(self, name: str, whole: bool) -> Tensor:
        """Returns the weight or the bias, either whole or as this column's slice."""
        vector = self.local(name).flatten()
        arrives_whole = self.declarations[name].use is Use.WHOLE
        if whole:
            return vector if arrives_whole else self.columns.all_gather(vector, self.dim)
        return self.columns.part(vector) if arrives_whole else vector

    def _normalise_pooled(self, x: Tensor, vectors: list[Tensor]) -> Tensor:
        """Normalises [samples, width]. That is so small that one all-gather of it and the weights is the least work."""
        whole = self.columns.all_gather(torch.cat([at_least_fp32(x), *(vector[None] for vector in vectors)]), self.dim)
        return self.columns.part(self._kernel(whole[: len(x)], list(whole[len(x) :]))).to(x.dtype)


class InnerNorm(Norm):
    """A norm over all heads or hidden units. It takes and returns this column's, and sends only statistics."""

    def forward(self, x: Tensor) -> Tensor:
        vectors = [self.local(name).flatten() for name in self.declarations]
        return self._normalise_whole(x, vectors) if self.columns.size == 1 else self._normalise_slice(x, vectors)


def create_norm(name: str, dim: int, eps: float, grid: Grid) -> LayerNorm2D:
    """Returns a "layernorm" or an "rmsnorm"."""
    return LayerNorm2D(dim, eps, grid=grid, centred=name == "layernorm")


def at_least_fp32(x: Tensor) -> Tensor:
    """Upcasts half precision to float32, and leaves float64 as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class LayerScale2D(PartitionedLayer):
    """Multiplies each channel by a learnt factor."""

    def __init__(self, dim: int, init_values: float, *, grid: Grid) -> None:
        super().__init__(grid)
        self.declare("gamma", Declaration(Layout.along_width(dim), Init("constant", init_values)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.local("gamma").squeeze(0)
