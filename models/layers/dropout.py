"""Drop-path and dropout, with masks that repeat under activation checkpointing and after a resume."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import IN_GRAPH, Grid, PartitionedLayer, RngKey, generator_for, to_device, torch_seeded
from ..parallel.torch_internals import has_hooks


class DropPath(PartitionedLayer):
    """Stochastic depth over [samples, ...].

    Whether a sample is dropped depends on the seed, the step, the layer and its position in the global batch.
    """

    def __init__(self, drop_prob: float = 0.0, *, grid: Grid) -> None:
        super().__init__(grid)
        self.drop_prob = drop_prob
        self._drawn = torch.ones(0)  # the factors for the next compiled call
        self._ones_for: tuple[int, torch.dtype] | None = None  # their length and dtype, if they are all ones

    @property
    def active(self) -> bool:
        return self.training and self.drop_prob > 0

    @property
    def draws_masks(self) -> bool:
        return self.active

    @property
    def drops_samples(self) -> bool:
        return self.active

    def forward(self, x: Tensor, key: RngKey | None = None) -> Tensor:
        if key is IN_GRAPH:
            return x * _per_sample(self._drawn, x) if self.training else x
        if not self.active:
            return x
        return x * _per_sample(self._all_factors(x, key or self.locate(x)), x)

    def draw(self, x: Tensor, key: RngKey) -> None:
        """Draws the mask for the compiled call that follows. A rate of 0 gives ones, so that blocks share one graph."""
        if self.active:
            self._drawn = self._all_factors(x, key)
            self._ones_for = None
        elif self.training and self._ones_for != (len(x), x.dtype):
            self._drawn = x.new_ones(len(x))
            self._ones_for = (len(x), x.dtype)

    def add_branch(
        self, residual: Tensor, branch: Callable[[Tensor], Tensor], x: Tensor, key: RngKey, multiple: int = 1
    ) -> Tensor:
        """Returns `residual + self(branch(x))`, without computing or sending most of the samples that are dropped.

        The branch gets all samples, or a multiple of `multiple`. Dropped samples fill the gap, with a factor of 0.
        """
        if key is IN_GRAPH or not self.active or type(self) is not DropPath or has_hooks(self):
            return residual + self(branch(x), key)
        if self.grid.fixed_inputs is not None:  # a CUDA graph's shapes cannot follow the mask
            return torch.addcmul(residual, branch(x), _per_sample(self._all_factors(x, key), x))
        keep = self._keep_mask(len(x), *key)
        count = math.ceil(keep.sum() / multiple) * multiple
        if count >= len(x):
            return torch.addcmul(residual, branch(x), _per_sample(self._factors(keep, x), x))
        chosen = np.argsort(~keep, kind="stable")[:count]  # the kept samples come first
        indices = to_device(torch.from_numpy(chosen), x.device)
        added = branch(x.index_select(0, indices)) * _per_sample(self._factors(keep[chosen], x), x)
        return _IndexAdd.apply(residual, indices, added.to(residual.dtype))

    def _keep_mask(self, samples: int, step: int, first_sample: int) -> np.ndarray:
        """Returns whether each sample is kept. All rows draw from one stream, each at its own positions."""
        draws = generator_for(*self.identity, "drop path", step).random(first_sample + samples)
        return draws[first_sample:] >= self.drop_prob

    def _all_factors(self, x: Tensor, key: RngKey) -> Tensor:
        """Returns the factor of each sample of `x`."""
        samples = len(x)
        fixed = self.grid.fixed_inputs
        if fixed is None:
            return self._factors(self._keep_mask(samples, *key), x)

        def draw(step: int) -> np.ndarray:
            return self._keep_mask(samples, step, key.first_sample) / (1 - self.drop_prob)

        return fixed.get((self, key.first_sample, samples), draw).to(x.dtype)

    def _factors(self, keep: np.ndarray, like: Tensor) -> Tensor:
        """Returns each sample's factor: 0, or the one that preserves the mean."""
        return to_device(torch.from_numpy(keep / (1 - self.drop_prob)).to(like.dtype), like.device)


class _IndexAdd(torch.autograd.Function):
    """`index_add` along the samples. torch's own keeps its source for the backward pass, only to know its shape."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, indices: Tensor, added: Tensor) -> Tensor:
        ctx.indices = indices
        return residual.index_add(0, indices, added)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        return gradient, None, gradient.index_select(0, ctx.indices)


def _per_sample(factors: Tensor, x: Tensor) -> Tensor:
    """Returns `factors` in the shape that broadcasts over the samples of `x`."""
    return factors.view(len(factors), *[1] * (x.ndim - 1))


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

    def seeded(self, x: Tensor, key: RngKey | None, part: int = 0) -> AbstractContextManager[None]:
        """Returns a context in which torch's generator is seeded for this layer, rank and `part` of the input."""
        key = key or self.locate(x, part=part)
        shard = (self.columns.index, self.grid.token_axis.index)
        return torch_seeded(x.device, *self.identity, "dropout", *key, *shard, part)

    def forward(self, x: Tensor, key: RngKey | None = None, part: int = 0) -> Tensor:
        if not self.active:
            return x
        if key is IN_GRAPH:
            return F.dropout(x, self.rate)
        return self._drop_seeded(x, key, part)

    @torch.compiler.disable
    def _drop_seeded(self, x: Tensor, key: RngKey | None, part: int) -> Tensor:
        with self.seeded(x, key, part):
            return F.dropout(x, self.rate)
