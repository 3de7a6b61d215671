"""Drop-path, with masks that are the same on any grid, under activation checkpointing and after a resume."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..parallel import IN_GRAPH, Grid, PartitionedLayer, RngKey, generator_for, to_device
from ..parallel.torch_internals import has_hooks


class _Mask(NamedTuple):
    """One layer's draw for a micro-batch. Each tensor is [samples]."""

    cache_key: tuple[Any, ...]
    factors: Tensor  # 0, or the one that preserves the mean
    kept: int  # all samples, if none may be skipped
    order: Tensor | None = None  # the samples' indices, the kept ones first
    factors_in_order: Tensor | None = None


class DropPath(PartitionedLayer):
    """Stochastic depth over [samples, ...].

    Whether a sample is dropped depends on the seed, the step, the layer and its position in the global batch.
    """

    def __init__(self, drop_prob: float = 0.0, *, grid: Grid) -> None:
        super().__init__(grid)
        self.drop_prob = drop_prob
        self._latest: _Mask | None = None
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
        return x * _per_sample(self._mask(x, key or self.locate(x)).factors, x)

    def draw(self, x: Tensor, key: RngKey) -> None:
        """Draws the mask for the compiled call that follows. A rate of 0 gives ones, so that blocks share one graph."""
        if self.active:
            vars(self).update(_drawn=self._mask(x, key).factors, _ones_for=None)  # nn.Module's setattr is slow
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
        mask = self._mask(x, key)
        count = math.ceil(mask.kept / multiple) * multiple
        if count >= len(x) or mask.order is None or mask.factors_in_order is None:
            return torch.addcmul(residual, branch(x), _per_sample(mask.factors, x))
        indices = mask.order[:count]
        added = branch(x.index_select(0, indices)) * _per_sample(mask.factors_in_order[:count], x)
        return _IndexAdd.apply(residual, indices, added.to(residual.dtype))

    def _mask(self, x: Tensor, key: RngKey) -> _Mask:
        if self._latest is None or self._latest.cache_key != self._cache_key(x, key):
            draw_masks_together([self], x, key)
        assert self._latest is not None
        return self._latest

    def _cache_key(self, x: Tensor, key: RngKey) -> tuple[Any, ...]:
        """Returns all that a mask depends on."""
        return key, x.shape[0], x.dtype, self.drop_prob, self.grid.fixed_inputs

    def _factors_on_host(self, samples: int, step: int, first_sample: int) -> np.ndarray:
        """Returns each sample's factor. All rows draw from one stream, each at its own positions."""
        draws = generator_for(*self.identity, "drop path", step).random(first_sample + samples)
        return (draws[first_sample:] >= self.drop_prob) / (1 - self.drop_prob)


def draw_masks_together(layers: Sequence[DropPath], x: Tensor, key: RngKey) -> None:
    """Draws the masks that these layers will need for inputs like `x`. A copy for each would cost the host far more."""
    layers = [layer for layer in layers if layer.active]
    if not layers:
        return
    samples = len(x)
    step, first_sample = key

    def draw(step: int) -> np.ndarray:
        return np.stack([layer._factors_on_host(samples, step, first_sample) for layer in layers])

    fixed = layers[0].grid.fixed_inputs
    each: Iterable[tuple[Any, ...]]
    if fixed is not None:  # a CUDA graph's shapes cannot follow the masks
        each = [(factors, samples) for factors in fixed.get((*layers, first_sample, samples), draw).to(x.dtype)]
    else:
        on_host = draw(step)
        orders = np.argsort(on_host == 0, kind="stable")
        both = np.stack([on_host, np.take_along_axis(on_host, orders, 1)])
        factors, in_order = to_device(torch.from_numpy(both).to(x.dtype), x.device)
        kept = np.count_nonzero(on_host, 1).tolist()
        each = zip(factors, kept, to_device(torch.from_numpy(orders), x.device), in_order, strict=True)
    for layer, fields in zip(layers, each, strict=True):
        vars(layer)["_latest"] = _Mask(layer._cache_key(x, key), *fields)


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
