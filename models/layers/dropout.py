"""Dropping samples and elements, with masks that repeat under recomputation and after a resume."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel.grid import Grid
from ..parallel.partitioned import PartitionedLayer
from ..parallel.randomness import Place, generator_for, torch_seeded


class DropPath(PartitionedLayer):
    """Stochastic depth. A sample's fate depends on the seed, step, layer and its position in the global batch."""

    def __init__(self, drop_prob: float = 0.0, *, grid: Grid) -> None:
        super().__init__(grid)
        self.drop_prob = drop_prob

    def forward(self, x: Tensor, place: Place | None = None) -> Tensor:
        if not self.training or not self.drop_prob:
            return x
        factors = (self._kept(x, place).double() / (1 - self.drop_prob)).to(x.dtype)
        return x * factors.to(x.device, non_blocking=True).view(-1, *[1] * (x.ndim - 1))

    def add_branch(self, residual: Tensor, branch: Callable[[Tensor], Tensor], x: Tensor, place: Place) -> Tensor:
        """`residual + self(branch(x))`, without computing or sending the samples that are dropped."""
        if not self.training or not self.drop_prob:
            return residual + branch(x)
        scale = 1 / (1 - self.drop_prob)
        kept = self._kept(x, place).nonzero()[:, 0]
        if len(kept) == len(x):
            return residual.add(branch(x), alpha=scale)
        kept = kept.to(x.device, non_blocking=True)
        return residual.index_add(0, kept, branch(x.index_select(0, kept)).to(residual.dtype), alpha=scale)

    def _kept(self, x: Tensor, place: Place | None) -> Tensor:
        step, first = place or self.locate(x)
        draws = generator_for(*self.identity, "drop path", step).random(first + len(x))[first:]
        return torch.from_numpy(draws >= self.drop_prob)


class Dropout2D(PartitionedLayer):
    """Element-wise dropout. Its masks depend on the grid."""

    def __init__(self, rate: float, *, grid: Grid) -> None:
        super().__init__(grid)
        self.rate = rate

    @property
    def active(self) -> bool:
        return self.training and self.rate > 0

    def seeded(self, x: Tensor, place: Place | None) -> AbstractContextManager[None]:
        return torch_seeded(x.device, *self.identity, "dropout", *(place or self.locate(x)), self.columns.index)

    def forward(self, x: Tensor, place: Place | None = None) -> Tensor:
        return self._drop(x, place) if self.active else x

    @torch.compiler.disable
    def _drop(self, x: Tensor, place: Place | None) -> Tensor:
        with self.seeded(x, place):
            return F.dropout(x, self.rate)
