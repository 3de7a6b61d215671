"""One direction of the grid, and the differentiable collectives along it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .exchange import start_gather, start_sum


@dataclass(frozen=True)
class Axis:
    """`size` ranks, of which this one is `index`. An axis of one rank communicates nothing.

    A *part* is one rank's slice of a tensor. The gradient rules assume that all columns of a row compute the same
    loss from the same whole output, so that the loss counts once.
    """

    size: int = 1
    index: int = 0
    group: dist.ProcessGroup | None = None
    direct_messages: bool = False

    def span(self, total: int, index: int | None = None) -> range:
        """The positions that a rank holds, cut as `torch.chunk` and DTensor cut: late ranks may get none."""
        longest = -(-total // self.size)
        start = (self.index if index is None else index) * longest
        return range(min(start, total), min(start + longest, total))

    def part(self, whole: Tensor, dim: int = -1) -> Tensor:
        span = self.span(whole.shape[dim])
        return whole.narrow(dim, span.start, len(span))

    def gather(self, part: Tensor, total: int, dim: int = -1) -> Tensor:
        """The whole tensor, of which each rank makes its own use: the ranks' gradients are added."""
        return self._pair(part, partial(self._gather, total=total, dim=dim), partial(self._sum_part, dim=dim))

    def sum_part(self, term: Tensor) -> Tensor:
        """This rank's part, along the last dimension, of the sum of all ranks' terms."""
        return self._pair(term, partial(self._sum_part, dim=-1), partial(self._gather, total=term.shape[-1], dim=-1))

    def gather_output(self, part: Tensor, total: int) -> Tensor:
        """The whole tensor, of which every rank makes the same use."""
        return self._pair(part, partial(self._gather, total=total, dim=-1), self.part)

    def sum_output(self, term: Tensor) -> Tensor:
        """The sum of all ranks' terms, of which every rank makes the same use."""
        return self._pair(term, self._sum, _unchanged)

    def share_input(self, whole: Tensor) -> Tensor:
        """Marks a tensor that all ranks hold and use differently, so that its gradient is added up."""
        return self._pair(whole, _unchanged, self._sum) if whole.requires_grad else whole

    def _pair(self, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
        return x if self.size == 1 else _communicate(x, forward, backward)

    def _gather(self, part: Tensor, total: int, dim: int) -> Tensor:
        assert self.group is not None
        if self.direct_messages:
            pieces = [
                part.contiguous() if rank == self.index else _resized(part, dim, len(self.span(total, rank)))
                for rank in range(self.size)
            ]
            start_gather(pieces, self.group).wait()
            return torch.cat(pieces, dim)
        padded = _padded(part, dim, len(self.span(total, 0))).contiguous()
        stacked = padded.new_empty((self.size, *padded.shape))
        if stacked.numel():
            _renamed("all_gather_single", "all_gather_into_tensor")(stacked.view(-1), padded.view(-1), self.group)
        return torch.cat(stacked.unbind(), dim).narrow(dim, 0, total).contiguous()

    def _sum_part(self, term: Tensor, dim: int) -> Tensor:
        assert self.group is not None
        lengths = [len(self.span(term.shape[dim], rank)) for rank in range(self.size)]
        pieces = term.split(lengths, dim)
        if self.direct_messages:
            total = _resized(term, dim, lengths[self.index])
            start_sum(total, pieces, self.group).wait()
            return total
        stacked = torch.stack([_padded(piece, dim, lengths[0]) for piece in pieces]).contiguous()
        total = _resized(term, dim, lengths[0])
        if total.numel():
            reduce_scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
            reduce_scatter(total.view(-1), stacked.view(-1), group=self.group)
        return total.narrow(dim, 0, lengths[self.index]).contiguous()

    def _sum(self, term: Tensor) -> Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        if total.numel():
            dist.all_reduce(total, group=self.group)
        return total


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[..., Tensor]) -> Tensor:
        ctx.opposite = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.opposite(gradient), None, None


@torch.compiler.disable
def _communicate(x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    return _Collective.apply(x, forward, backward)


def _unchanged(x: Tensor) -> Tensor:
    return x.view_as(x)


def _resized(like: Tensor, dim: int, length: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = length
    return like.new_empty(shape)


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return torch.cat([x, _resized(x, dim, missing).zero_()], dim) if missing else x


def _renamed(since_2_14: str, before: str) -> Callable[..., object]:
    return getattr(dist, since_2_14, None) or getattr(dist, before)
