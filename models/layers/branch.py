"""The dataflow of attention and the MLP: gather the width, widen, mix, narrow, and sum back into slices."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..parallel import Arriving, PartitionedLayer, SequenceShards, compute_dtype
from .norm import LayerNorm2D
from .width import own_width, whole_width


@dataclass(eq=False)
class Branch:
    """Runs in parts, so that one part travels while another is computed. `mix` and `narrow` get the part's number.

    A layer that saves memory keeps only its slice of the input, and gathers again in the backward pass.
    """

    layer: PartitionedLayer
    dim: int
    norm: nn.Module | None
    widen: Callable[[Tensor], Tensor]  # from the whole width to this column's heads or hidden units
    mix: Callable[[Tensor, int], Tensor]
    narrow: Callable[[Tensor], Tensor]  # to this column's term of the sum, at the whole width
    mixes_tokens: bool

    def run(self, x: Tensor, parts: int) -> Tensor:
        """`x` and the result are [samples, tokens, this column's width]."""
        columns = self.layer.columns
        x = self._normalise_slice(x).to(compute_dtype(x))
        if parts == 1:
            wide = self.layer.recomputed(self._gather_and_widen, x) if self._saves else self._gather_and_widen(x)
            return columns.reduce_scatter(self.narrow(self.mix(wide, 0)))

        cut = 0 if len(x) >= parts or x.ndim < 3 else 1  # the samples, or else the tokens
        parts = max(1, min(parts, x.shape[cut]))
        wides = self._widen_parts(x.tensor_split(parts, cut))
        mixed: Iterable[Tensor]
        if self.mixes_tokens and cut == 1:
            mixed = self.mix(torch.cat(list(wides), cut), 0).tensor_split(parts, cut)
        else:
            mixed = (self.mix(wide, number) for number, wide in enumerate(wides))
        sums = [columns.start_reduce_scatter(self.narrow(part)) for part in mixed]
        return torch.cat([arriving.wait() for arriving in sums], cut)

    @property
    def _saves(self) -> bool:
        # A recomputed block keeps nothing, so it need not gather a third time.
        return self.layer.saves_memory and not self.layer.is_recomputed and torch.is_grad_enabled()

    @property
    def _norm_takes_whole_width(self) -> bool:
        return isinstance(self.norm, LayerNorm2D) and self.norm.takes_whole_width

    def _normalise_slice(self, x: Tensor) -> Tensor:
        """For a norm that cannot run on the gathered input. It costs collectives of its own."""
        if self.norm is None or self._norm_takes_whole_width:
            return x
        if isinstance(self.norm, PartitionedLayer):
            return self.norm(x)
        return own_width(self.layer, self.norm(whole_width(self.layer, x, self.dim)))

    def _widen_whole(self, whole: Tensor) -> Tensor:
        return self.widen(self.norm(whole) if self.norm is not None and self._norm_takes_whole_width else whole)

    def _gather_and_widen(self, x: Tensor) -> Tensor:
        return self._widen_whole(self.layer.columns.all_gather(x, self.dim))

    def _widen_parts(self, parts: Sequence[Tensor]) -> Iterable[Tensor]:
        if self._saves and torch.compiler.is_compiling():
            # The compiler drops the products that the backward pass does not need, so one region can hold all parts.
            return self.layer.recomputed(lambda *parts: list(self._as_they_arrive(parts, recomputed=False)), *parts)
        return self._as_they_arrive(parts, recomputed=self._saves)

    def _as_they_arrive(self, parts: Sequence[Tensor], recomputed: bool) -> Iterator[Tensor]:
        gathers = [self.layer.columns.start_all_gather(part, self.dim) for part in parts]
        for part in parts:
            if recomputed:
                yield self.layer.recomputed(self._widening_once([gathers.pop(0)]), part)
            else:
                yield self._widen_whole(gathers.pop(0).wait())

    def _widening_once(self, unused: list[Arriving]) -> Callable[[Tensor], Tensor]:
        """The forward pass takes the gather that is under way. Its recomputation finds none, and makes its own."""
        return lambda part: self._widen_whole(unused.pop().wait()) if unused else self._gather_and_widen(part)


def parts_for(
    layer: PartitionedLayer, x: Tensor, dim: int, compiled: bool = False, spread: SequenceShards | None = None
) -> int:
    """Into how many parts to cut `x`. All columns get the same answer, whatever their share of the width.

    With a `spread`, so do all its rows.
    """
    tokens = math.prod(x.shape[:-1]) if spread is None else len(x) * max(spread.counts)
    if layer.columns.size == 1 or tokens < 2:
        return 1
    gathered_bytes = tokens * dim * compute_dtype(x).itemsize
    return layer.overlap or layer.grid.transport.parts(gathered_bytes, compiled or torch.compiler.is_compiling())
