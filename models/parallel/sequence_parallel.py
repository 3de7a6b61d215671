"""Sequence parallelism: a sample's tokens are sharded over the neighbouring rows that share the sample.

All those rows compute the same loss, and every backward pass over them sums their gradients. Each row's gradients are
therefore too large by the number of rows, which FSDP2's mean over the rows takes back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from .collectives import Axis, PendingAllToAll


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
        """The positions of each row's tokens."""
        return [range(stop - count, stop) for count, stop in zip(self.counts, accumulate(self.counts), strict=True)]

    @property
    def own(self) -> range:
        """The positions of this row's tokens."""
        return self.spans[self.axis.index]

    def within(self, start: int, stop: int | None = None) -> "SequenceShards":
        """Returns the shards of the tokens from `start` to `stop`."""
        if stop is None:
            stop = sum(self.counts)
        return SequenceShards(self.axis, tuple(len(_intersection(span, range(start, stop))) for span in self.spans))

    def fetch(self, tokens: Tensor, wanted: Sequence[range]) -> Tensor:
        """Returns the tokens at the positions that this row wants, from whichever rows hold them, by an all-to-all.

        `tokens` is [samples, this row's tokens, width]. `wanted` has a range for each row, and they may overlap.
        """
        if self.axis.size == 1:
            return tokens[:, wanted[0].start : wanted[0].stop]
        samples, _, width = tokens.shape
        own = self.own
        sent = [_intersection(own, span) for span in wanted]
        # With the tokens first, what arrives is already joined along them.
        pieces = [tokens[:, span.start - own.start : span.stop - own.start].transpose(0, 1) for span in sent]
        counts = [len(_intersection(span, wanted[self.axis.index])) for span in self.spans]
        received = PendingAllToAll.of(self.axis, pieces, [count * samples * width for count in counts]).wait()
        return received.view(sum(counts), samples, width).transpose(0, 1)


def _intersection(span: range, other: range) -> range:
    """Returns the positions in both ranges. An empty result still lies within `span`."""
    start = min(max(span.start, other.start), span.stop)
    return range(start, max(start, min(span.stop, other.stop)))
