"""The tensor parallelism that attention and the MLP share, with its overlap of communication and computation."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..parallel import Axis, PartitionedLayer, PendingCollective, SequenceShards, compute_dtype
from .norm import LayerNorm2D


@dataclass(eq=False)
class Branch:
    """Computes `reduce_scatter(last(middle(first(norm(all_gather(x))))))`, with both collectives along the width.

    The input can be cut into parts, so that one part is sent while another is computed. In the saving memory mode, only
    this column's slice of the input is kept for the backward pass, which all-gathers it again.
    Selective recomputation keeps neither the norm's output nor an activation's.
    """

    layer: PartitionedLayer
    dim: int
    norm: nn.Module | None
    first: Callable[[Tensor], Tensor]  # column-parallel: from the whole width to this column's heads or hidden units
    middle: Callable[[Tensor, int], Tensor]  # attention or the activation. It also gets the part's number
    last: Callable[[Tensor], Tensor]  # row-parallel: to this column's partial sum, at the whole width
    mixes_tokens: bool  # whether `middle` needs all of a sample's tokens at once

    def run(self, x: Tensor, parts: int) -> Tensor:
        """Takes and returns [samples, tokens, this column's width]."""
        x = self._norm_before_gather(x).to(compute_dtype(x))
        if parts > 1:
            return self._run_overlapped(x, parts)
        hidden = self.layer.recomputed(self._gather_and_first, x) if self._gathers_again else self._gather_and_first(x)
        return self.layer.columns.reduce_scatter(self._middle_and_last(hidden, 0))

    def _run_overlapped(self, x: Tensor, parts: int) -> Tensor:
        """Runs the parts through generators, so that each part's reduce-scatter starts before the next is computed."""
        split_dim = 0 if len(x) >= parts or x.ndim < 3 else 1  # the samples, or else the tokens
        parts = max(1, min(parts, x.shape[split_dim]))
        hidden = self._first_of_parts(x.tensor_split(parts, split_dim))
        if self.mixes_tokens and split_dim == 1:
            attended = self.middle(torch.cat(list(hidden), split_dim), 0)
            outputs = (self.last(part) for part in attended.tensor_split(parts, split_dim))
        else:
            outputs = (self._middle_and_last(part, number) for number, part in enumerate(hidden))
        reductions = [self.layer.columns.start_reduce_scatter(part) for part in outputs]
        return torch.cat([reduction.wait() for reduction in reductions], split_dim)

    @property
    def _gathers_again(self) -> bool:
        # A checkpointed block keeps nothing, so it need not all-gather a third time.
        return self.layer.saves_memory and not self.layer.is_recomputed and torch.is_grad_enabled()

    @property
    def _is_selective(self) -> bool:
        return self.layer.recomputes_selectively and not self.layer.is_recomputed and torch.is_grad_enabled()

    @property
    def _norm_follows_gather(self) -> bool:
        return isinstance(self.norm, LayerNorm2D) and self.norm.takes_whole_width

    def _norm_before_gather(self, x: Tensor) -> Tensor:
        """Applies a norm that a user put in, which cannot run on the gathered input. It has collectives of its own."""
        if self.norm is None or self._norm_follows_gather:
            return x
        if isinstance(self.norm, PartitionedLayer):
            return self.norm(x)
        columns = self.layer.columns
        return scatter_width(columns, self.norm(columns.all_gather_output(x, self.dim)))

    def _norm_and_first(self, gathered: Tensor) -> Tensor:
        norm = self.norm
        if norm is None or not self._norm_follows_gather:
            return self.first(gathered)
        if self._is_selective and not self._gathers_again:  # which redoes the norm anyway
            return self._product_of_recomputed(self.first, norm, gathered)
        return self.first(norm(gathered))

    def _middle_and_last(self, hidden: Tensor, part: int) -> Tensor:
        if self._is_selective and not self.mixes_tokens:
            return self._product_of_recomputed(self.last, lambda hidden: self.middle(hidden, part), hidden)
        return self.last(self.middle(hidden, part))

    def _product_of_recomputed(
        self, linear: Callable[[Tensor], Tensor], cheap: Callable[[Tensor], Tensor], x: Tensor
    ) -> Tensor:
        """Returns `linear(cheap(x))`. The backward pass runs `cheap` again, so that its output need not be kept."""
        if torch.compiler.is_compiling():  # the compiler redoes all of a checkpoint that anything later needs
            return linear(self.layer.recomputed(cheap, x))
        # A product saves its input before it multiplies, so the second pass stops short of it.
        return self.layer.recomputed(lambda x: linear(cheap(x)), x)

    def _gather_and_first(self, x: Tensor) -> Tensor:
        return self._norm_and_first(self.layer.columns.all_gather(x, self.dim))

    def _first_of_parts(self, parts: Sequence[Tensor]) -> Iterable[Tensor]:
        if self._gathers_again and torch.compiler.is_compiling():
            # The compiler drops the products that the backward pass does not need, so one region can hold all parts.
            return self.layer.recomputed(lambda *parts: list(self._first_on_arrival(parts, checkpointed=False)), *parts)
        return self._first_on_arrival(parts, checkpointed=self._gathers_again)

    def _first_on_arrival(self, parts: Sequence[Tensor], checkpointed: bool) -> Iterator[Tensor]:
        """Starts every part's all-gather, and yields the output of `first` for each as it arrives."""
        gathers = [self.layer.columns.start_all_gather(part, self.dim) for part in parts]
        for part in parts:
            if checkpointed:
                yield self.layer.recomputed(self._first_after([gathers.pop(0)]), part)
            else:
                yield self._norm_and_first(gathers.pop(0).wait())

    def _first_after(self, pending: list[PendingCollective]) -> Callable[[Tensor], Tensor]:
        """Returns a function that uses up the `pending` all-gather, and makes its own when it is recomputed."""
        return lambda part: self._norm_and_first(pending.pop().wait()) if pending else self._gather_and_first(part)


def count_parts(
    layer: PartitionedLayer, x: Tensor, dim: int, compiled: bool = False, shards: SequenceShards | None = None
) -> int:
    """Returns into how many parts a branch cuts `x`.

    All columns get the same answer, whatever their slice of the width. So do all rows that hold the `shards`.
    """
    tokens = math.prod(x.shape[:-1]) if shards is None else len(x) * max(shards.counts)
    if layer.columns.size == 1 or tokens < 2:
        return 1
    gathered_bytes = tokens * dim * compute_dtype(x).itemsize
    return layer.overlap or layer.grid.transport.parts(gathered_bytes, compiled or torch.compiler.is_compiling())


def scatter_width(columns: Axis, whole: Tensor) -> Tensor:
    """Returns this column's slice of a tensor that all columns hold. Forward: slice. Backward: all-reduce."""
    return columns.part(columns.all_reduce_gradient(whole))
