"""Dropping samples and elements, with masks that repeat under recomputation and after a resume."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import IN_GRAPH, Grid, PartitionedLayer, RngKey, generator_for, torch_seeded
from ..parallel.torch_internals import has_hooks


class DropPath(PartitionedLayer):
    """Stochastic depth over [samples, ...].

    A sample's fate depends on the seed, step, layer and its position in the global batch.
    """

    def __init__(self, drop_prob: float = 0.0, *, grid: Grid) -> None:
        super().__init__(grid)
        self.drop_prob = drop_prob
        self._drawn = torch.ones(0)
        self._ones_for: tuple[int, torch.dtype] | None = None

    @property
    def active(self) -> bool:
        return self.training and self.drop_prob > 0

    @property
    def draws_masks(self) -> bool:
        return self.active

    @property
    def drops_samples(self) -> bool:
        return self.active

    def forward(self, x: Tensor, place: RngKey | None = None) -> Tensor:
        if place is IN_GRAPH:
            return x * _for_each_sample(self._drawn, x) if self.training else x
        return x * _for_each_sample(self._factors(self._kept(x, place), x), x) if self.active else x

    def draw(self, x: Tensor, place: RngKey) -> None:
        """For the compiled call that follows. A rate of 0 draws ones, so that all blocks share one graph."""
        if self.active:
            self._drawn, self._ones_for = self._factors(self._kept(x, place), x), None
        elif self.training and self._ones_for != (len(x), x.dtype):
            self._drawn, self._ones_for = x.new_ones(len(x)), (len(x), x.dtype)

    def add_branch(
        self, residual: Tensor, branch: Callable[[Tensor], Tensor], x: Tensor, place: RngKey, multiple: int = 1
    ) -> Tensor:
        """`residual + self(branch(x))`, without computing or sending most of the samples that are dropped.

        The branch gets all samples or a `multiple`: dropped ones fill the gap, and count for nothing.
        """
        if place is IN_GRAPH or not self.active or type(self) is not DropPath or has_hooks(self):
            return residual + self(branch(x), place)
        kept = self._kept(x, place)
        count = -(-int(kept.sum()) // multiple) * multiple
        if count >= len(x):
            return torch.addcmul(residual, branch(x), _for_each_sample(self._factors(kept, x), x))
        chosen = np.argsort(~kept, kind="stable")[:count]
        rows = _on_device(torch.from_numpy(chosen), x.device)
        added = branch(x.index_select(0, rows)) * _for_each_sample(self._factors(kept[chosen], x), x)
        return _IndexAdd.apply(residual, rows, added.to(residual.dtype))

    def _kept(self, x: Tensor, place: RngKey | None) -> np.ndarray:
        step, first = place or self.locate(x)
        return generator_for(*self.identity, "drop path", step).random(first + len(x))[first:] >= self.drop_prob

    def _factors(self, kept: np.ndarray, like: Tensor) -> Tensor:
        return _on_device(torch.from_numpy(kept / (1 - self.drop_prob)).to(like.dtype), like.device)


class _IndexAdd(torch.autograd.Function):
    """`index_add` along the samples. torch's own keeps its source for the backward pass, only to know its shape."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, rows: Tensor, added: Tensor) -> Tensor:
        ctx.rows = rows
        return residual.index_add(0, rows, added)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        return gradient, None, gradient.index_select(0, ctx.rows)


def _for_each_sample(factors: Tensor, x: Tensor) -> Tensor:
    return factors.view(len(factors), *[1] * (x.ndim - 1))


def _on_device(values: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory is sure not to wait for the work that a GPU has queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


class Dropout2D(PartitionedLayer):
    """Element-wise dropout. Its masks depend on the grid, the overlap and whether the block is compiled."""

    def __init__(self, rate: float, *, grid: Grid) -> None:
        super().__init__(grid)
        self.rate = rate

    @property
    def active(self) -> bool:
        return self.training and self.rate > 0

    @property
    def draws_masks(self) -> bool:
        return self.active

    def seeded(self, x: Tensor, place: RngKey | None, part: int = 0) -> AbstractContextManager[None]:
        where = (*(place or self.locate(x, part=part)), self.columns.index, self.grid.token_axis.index, part)
        return torch_seeded(x.device, *self.identity, "dropout", *where)

    def forward(self, x: Tensor, place: RngKey | None = None, part: int = 0) -> Tensor:
        if not self.active:
            return x
        return F.dropout(x, self.rate) if place is IN_GRAPH else self._drop_seeded(x, place, part)

    @torch.compiler.disable
    def _drop_seeded(self, x: Tensor, place: RngKey | None, part: int) -> Tensor:
        with self.seeded(x, place, part):
            return F.dropout(x, self.rate)
