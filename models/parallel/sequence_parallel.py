"""A sample's tokens, spread over the neighbouring rows that share it.

Every collective here has its true adjoint, and all those rows compute the same loss. Each row's gradients for its own
tokens are then too large by the number of rows, which FSDP2's mean over the rows takes back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from . import torch_internals
from .collectives import Axis


@dataclass(frozen=True)
class SequenceShards:
    """How many of a sequence's tokens each row holds, in order. Any count may be 0."""

    axis: Axis
    counts: tuple[int, ...]

    @classmethod
    def evenly(cls, axis: Axis, total: int) -> "SequenceShards":
        return cls(axis, tuple(len(axis.span(total, row)) for row in range(axis.size)))

    @property
    def spans(self) -> list[range]:
        return [range(stop - count, stop) for count, stop in zip(self.counts, accumulate(self.counts), strict=True)]

    @property
    def own(self) -> range:
        return self.spans[self.axis.index]

    def within(self, start: int, stop: int | None = None) -> "SequenceShards":
        """Of the tokens from `start` to `stop` alone."""
        wanted = range(start, sum(self.counts) if stop is None else stop)
        return SequenceShards(self.axis, tuple(len(overlap(span, wanted)) for span in self.spans))

    def fetch(self, tokens: Tensor, wanted: Sequence[range]) -> Tensor:
        """From this row's [samples, tokens, width] to those that it wants. Rows may want some of the same."""
        own, (samples, _, width) = self.own, tokens.shape
        if self.axis.size == 1:
            return tokens[:, wanted[0].start : wanted[0].stop]
        given = [overlap(own, span) for span in wanted]
        pieces = [tokens[:, span.start - own.start : span.stop - own.start].transpose(0, 1) for span in given]
        counts = [len(overlap(span, wanted[self.axis.index])) for span in self.spans]
        arrived = Swap.of(self.axis, pieces, [count * samples * width for count in counts]).wait()
        return arrived.view(sum(counts), samples, width).transpose(0, 1)


def overlap(span: range, other: range) -> range:
    """If it is empty, it still lies within `span`."""
    start = min(max(span.start, other.start), span.stop)
    return range(start, max(start, min(span.stop, other.stop)))


class Swap:
    """An all-to-all under way, of flat pieces with any lengths. As with `Arriving`, its backward pass overlaps too."""

    def __init__(self, axis: Axis, flat: Tensor, sent: list[int], received: list[int]) -> None:
        self.axis, self.sent, self.received = axis, sent, received
        self.buffer = torch_internals.start_all_to_all(flat.detach(), sent, received, axis.group_name)
        self.link: Tensor | None = _Link.apply(flat)

    @classmethod
    def of(cls, axis: Axis, pieces: Sequence[Tensor], received: list[int]) -> "Swap":
        """`pieces` has one for each rank."""
        return cls(
            axis, torch.cat([piece.flatten() for piece in pieces]), [piece.numel() for piece in pieces], received
        )

    def reversed(self, flat: Tensor) -> "Swap":
        """Sends each rank as much as it sent here."""
        return Swap(self.axis, flat, self.received, self.sent)

    def wait(self) -> Tensor:
        link, self.link = self.link, None  # for the reason in `Arriving.wait`
        return _Wait.apply(link, self.buffer, self.axis, self.sent, self.received)


class _Link(torch.autograd.Function):
    """Gives a tensor without memory, as whose gradient autograd carries the returning buffer here."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor) -> Tensor:
        return flat.new_empty_strided(flat.shape, [0])

    @staticmethod
    def backward(ctx: Any, buffer: Tensor) -> Tensor:
        return torch_internals.wait_for(buffer)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, buffer: Tensor, axis: Axis, sent: list[int], received: list[int]) -> Tensor:
        ctx.route = (received, sent, axis.group_name)
        return torch_internals.wait_for(buffer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return torch_internals.start_all_to_all(gradient.contiguous(), *ctx.route), None, None, None, None
