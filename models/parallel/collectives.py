"""Differentiable collectives along one axis of the grid.

| Method of `Axis`      | Forward        | Backward       | Use it when                                             |
|-----------------------|----------------|----------------|---------------------------------------------------------|
| `all_gather`          | all-gather     | reduce-scatter | each rank computes something else from the result       |
| `all_gather_output`   | all-gather     | slice          | all ranks compute the same from the result              |
| `reduce_scatter`      | reduce-scatter | all-gather     | each rank needs its shard of a sum                      |
| `all_reduce`          | all-reduce     | all-reduce     | each rank computes something else from the sum          |
| `all_reduce_output`   | all-reduce     | identity       | all ranks compute the same from the sum (Megatron's g)  |
| `all_reduce_gradient` | identity       | all-reduce     | each rank computes something else from one input (f)    |

All columns of a row compute the same loss, which must count once. So the gradients of a result are summed over the
ranks only where they use it differently. The wrong choice raises no error: it gives a wrong gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import torch_internals


@dataclass(frozen=True)
class Axis:
    """A process group of `size` ranks, of which this one is `index`. An axis of one rank communicates nothing.

    Shards may be unequal or empty, so an all-gather is told the `total` length of its result.
    """

    size: int = 1
    index: int = 0
    group_name: str = ""

    def all_gather(self, shard: Tensor, total: int, dim: int = -1) -> Tensor:
        """Forward: all-gather. Backward: reduce-scatter."""
        if self.size == 1:
            return shard
        dim %= shard.ndim
        return _Blocking.apply(shard, _AllGather(self, total, dim), _ReduceScatter(self, total, dim))

    def all_gather_output(self, shard: Tensor, total: int) -> Tensor:
        """Forward: all-gather along the last dimension. Backward: take this rank's slice."""
        if self.size == 1:
            return shard
        return _AllGatherOutput.apply(shard, _AllGather(self, total, shard.ndim - 1))

    def reduce_scatter(self, partial_sum: Tensor, dim: int = -1) -> Tensor:
        """Forward: reduce-scatter. Backward: all-gather."""
        if self.size == 1:
            return partial_sum
        dim %= partial_sum.ndim
        total = partial_sum.shape[dim]
        return _Blocking.apply(partial_sum, _ReduceScatter(self, total, dim), _AllGather(self, total, dim))

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Forward: all-reduce. Backward: all-reduce."""
        return self.all_reduce_gradient(self.all_reduce_output(partial_sum))

    def all_reduce_output(self, partial_sum: Tensor) -> Tensor:
        """Forward: all-reduce. Backward: identity."""
        if self.size == 1:
            return partial_sum
        return _AllReduceOutput.apply(partial_sum, self)

    def all_reduce_gradient(self, replicated: Tensor) -> Tensor:
        """Forward: identity. Backward: all-reduce."""
        if self.size == 1 or not replicated.requires_grad:
            return replicated
        return _AllReduceGradient.apply(replicated, self)

    def start_all_gather(self, shard: Tensor, total: int) -> "PendingCollective":
        """Starts `all_gather` along the last dimension, and returns without waiting for it."""
        dim = shard.ndim - 1
        return PendingCollective(shard, _AllGather(self, total, dim), _ReduceScatter(self, total, dim))

    def start_reduce_scatter(self, partial_sum: Tensor) -> "PendingCollective":
        """Starts `reduce_scatter` along the last dimension, and returns without waiting for it."""
        dim = partial_sum.ndim - 1
        total = partial_sum.shape[dim]
        return PendingCollective(partial_sum, _ReduceScatter(self, total, dim), _AllGather(self, total, dim))

    def span(self, total: int, index: int | None = None) -> range:
        """Returns the positions that a rank holds. As with `torch.chunk` and DTensor, the last ranks may get none."""
        if index is None:
            index = self.index
        longest = self.longest(total)
        start = index * longest
        return range(min(start, total), min(start + longest, total))

    def longest(self, total: int) -> int:
        """Returns the length of the longest shard, which is the first."""
        return (total + self.size - 1) // self.size

    def part(self, whole: Tensor, dim: int = -1) -> Tensor:
        """Returns this rank's slice of `whole`, without communication."""
        span = self.span(whole.shape[dim])
        return whole.narrow(dim, span.start, len(span))


class PendingCollective:
    """A collective that overlaps with the computation between its start and `wait`.

    So does the collective of its backward pass, which starts where `wait` was called and is awaited where this began.
    """

    def __init__(self, x: Tensor, forward: "_Collective", backward: "_Collective") -> None:
        self._forward = forward
        self._backward = backward
        self._buffer = forward.start(x.detach())
        self._placeholder: Tensor | None = _WaitInBackward.apply(x, backward)

    def wait(self) -> Tensor:
        """Returns the result. Call it once."""
        # A placeholder that outlived a graph break would get a second gradient, of zeros. Adding that would read the
        # backward pass's buffer before it has arrived.
        placeholder = self._placeholder
        self._placeholder = None
        return _WaitInForward.apply(placeholder, self._buffer, self._forward, self._backward)


class PendingAllToAll(PendingCollective):
    """Forward: all-to-all. Backward: all-to-all, the other way.

    `sent` and `received` count the elements of the one-dimensional `flat` that go to and come from each rank.
    """

    def __init__(self, axis: Axis, flat: Tensor, sent: list[int], received: list[int]) -> None:
        super().__init__(flat, _AllToAll(axis, sent, received), _AllToAll(axis, received, sent))
        self.axis = axis
        self.sent = sent
        self.received = received

    @classmethod
    def of(cls, axis: Axis, pieces: Sequence[Tensor], received: list[int]) -> "PendingAllToAll":
        """Starts sending `pieces[rank]` to each rank."""
        flat = torch.cat([piece.flatten() for piece in pieces])
        return cls(axis, flat, [piece.numel() for piece in pieces], received)

    def reversed(self, flat: Tensor) -> "PendingAllToAll":
        """Starts sending each rank as many elements of `flat` as it sent here."""
        return PendingAllToAll(self.axis, flat, self.received, self.sent)


# The gradient rules.


class _Blocking(torch.autograd.Function):
    """Runs one collective in the forward pass and another in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: "_Collective", backward: "_Collective") -> Tensor:
        ctx.collective = backward
        return forward.finish(forward.start(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective.finish(ctx.collective.start(gradient)), None, None


class _AllGatherOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, all_gather: "_AllGather") -> Tensor:
        ctx.axis = all_gather.axis
        return all_gather.finish(all_gather.start(shard))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.axis.part(gradient), None


class _AllReduceOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial_sum: Tensor, axis: Axis) -> Tensor:
        return _all_reduce(partial_sum, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AllReduceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicated: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return replicated.view_as(replicated)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(gradient, ctx.axis), None


class _WaitInForward(torch.autograd.Function):
    """Forward: waits for the collective. Backward: starts the other one, and passes its buffer on unread."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, buffer: Tensor, forward: "_Collective", backward: "_Collective"
    ) -> Tensor:
        ctx.collective = backward
        return forward.finish(buffer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.collective.start(gradient), None, None, None


class _WaitInBackward(torch.autograd.Function):
    """Forward: returns a placeholder without values. Backward: waits for the collective that `_WaitInForward` started.

    Autograd carries that collective's buffer here as the placeholder's gradient, so the two have the same shape.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, backward: "_Collective") -> Tensor:
        ctx.collective = backward
        return x.new_empty_strided(backward.buffer_shape(x.shape), [0] * x.ndim)

    @staticmethod
    def backward(ctx: Any, buffer: Tensor) -> tuple[Tensor, None]:
        return ctx.collective.finish(buffer), None


# The communication, outside autograd. `start` returns a buffer that must not be read, and `finish` waits for it and
# returns the result. `buffer_shape` gives the buffer's shape from the result's.
# The backends need shards of one length, joined along dimension 0, so they are padded and rearranged.


@dataclass(frozen=True)
class _AllGather:
    axis: Axis
    total: int
    dim: int

    def start(self, shard: Tensor) -> Tensor:
        padded = _pad(shard, self.dim, self.axis.longest(self.total))
        if not padded.numel():
            return shard.new_empty(self.buffer_shape(shard.shape))
        return torch_internals.start_all_gather(padded.contiguous(), self.axis.size, self.axis.group_name)

    def finish(self, buffer: Tensor) -> Tensor:
        ranks = self.axis.size
        gathered = _wait(buffer)
        shape = [len(gathered) // ranks, *gathered.shape[1:]]  # of one padded shard
        by_rank = gathered.view(ranks, math.prod(shape[: self.dim]), math.prod(shape[self.dim :]))
        shape[self.dim] *= ranks
        return _unpad(by_rank.transpose(0, 1).reshape(shape), self.dim, self.total)

    def buffer_shape(self, shape: Sequence[int]) -> list[int]:
        return _joined_shape(_with_length(shape, self.dim, self.axis.longest(self.total)), self.axis.size)


@dataclass(frozen=True)
class _ReduceScatter:
    axis: Axis
    total: int
    dim: int

    def start(self, partial_sum: Tensor) -> Tensor:
        ranks = self.axis.size
        shape = self.buffer_shape(partial_sum.shape)  # of one padded shard
        if not math.prod(shape):
            return partial_sum.new_empty(shape)
        padded = _pad(partial_sum, self.dim, ranks * shape[self.dim])
        by_rank = padded.reshape(math.prod(shape[: self.dim]), ranks, -1).transpose(0, 1)
        joined = by_rank.contiguous().view(_joined_shape(shape, ranks))
        return torch_internals.start_reduce_scatter(joined, ranks, self.axis.group_name)

    def finish(self, buffer: Tensor) -> Tensor:
        return _unpad(_wait(buffer), self.dim, len(self.axis.span(self.total)))

    def buffer_shape(self, shape: Sequence[int]) -> list[int]:
        return _with_length(shape, self.dim, self.axis.longest(self.total))


@dataclass(frozen=True)
class _AllToAll:
    axis: Axis
    sent: list[int]
    received: list[int]

    def start(self, flat: Tensor) -> Tensor:
        return torch_internals.start_all_to_all(flat.contiguous(), self.sent, self.received, self.axis.group_name)

    def finish(self, buffer: Tensor) -> Tensor:
        return torch_internals.wait_for(buffer)  # a rank that receives nothing may still be sending

    def buffer_shape(self, shape: Sequence[int]) -> list[int]:
        return list(shape)


_Collective = _AllGather | _ReduceScatter | _AllToAll


def _all_reduce(partial_sum: Tensor, axis: Axis) -> Tensor:
    if not partial_sum.numel():
        return partial_sum.clone()
    return _wait(torch_internals.start_all_reduce(partial_sum.contiguous(), axis.group_name))


def _wait(buffer: Tensor) -> Tensor:
    """Waits for a collective. None was started for an empty buffer."""
    return torch_internals.wait_for(buffer) if buffer.numel() else buffer


def _with_length(shape: Sequence[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]


def _joined_shape(shard_shape: list[int], ranks: int) -> list[int]:
    return [ranks * shard_shape[0], *shard_shape[1:]]


def _pad(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    if not missing:
        return x
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing))


def _unpad(x: Tensor, dim: int, length: int) -> Tensor:
    """Cuts `x` to `length` by a copy, since a view would keep the padding in memory."""
    if x.shape[dim] == length:
        return x
    return x.narrow(dim, 0, length).clone(memory_format=torch.contiguous_format)
