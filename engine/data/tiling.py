"""Where sliding windows lie, and how they are grouped into blocks that can be blended on their own."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

_FEWEST_WINDOWS = 3  # across a block that is cut to save memory. With fewer, most windows would run twice


class Span(NamedTuple):
    """Some pixels along one side, and all the windows that touch them."""

    pixels: slice
    windows: range


Block = tuple[Span, ...]  # for each side. A window that lies across two blocks runs for both


@dataclass(frozen=True)
class Side:
    """The windows along one side of an image or a volume. As in MONAI, the last one ends at the edge.

    Windows lie on `scaled` pixels, which differ from the file's own `size` only in a volume that is resampled.
    """

    size: int
    scaled: int
    length: int  # of a window
    overlap: float

    @cached_property
    def starts(self) -> list[int]:
        slack = max(0, self.scaled - self.length)
        stride = max(1, int(self.length * (1 - self.overlap)))
        return [*range(0, slack, stride), slack]

    def covered(self, window: int) -> slice:
        """Returns the file's pixels whose centres lie in a window."""
        start = self.starts[window]
        return slice(self._first_pixel_from(start), self._first_pixel_from(start + self.length))

    def nearest(self, window: int) -> slice:
        """Returns the scaled pixels that are nearer to this window's centre than to another's."""
        starts = self.starts
        start = (starts[window - 1] + starts[window] + self.length) // 2 if window else 0
        is_last = window == len(starts) - 1
        return slice(start, self.scaled if is_last else (starts[window] + starts[window + 1] + self.length) // 2)

    def cut(self, parts: int) -> list[Span]:
        """Returns up to so many spans with about equally many windows. They hold each pixel once."""
        count = len(self.starts)
        spans = []
        for first, stop in pairwise(count * part // parts for part in range(parts + 1)):
            end = self.size if stop == count else self.covered(stop).start
            pixels = slice(self.covered(first).start, end)
            if pixels.start < pixels.stop:
                spans.append(Span(pixels, range(bisect_right(self.starts, self.starts[first] - self.length), stop)))
        return spans

    def _first_pixel_from(self, position: int) -> int:
        return min(self.size, (2 * position * self.size + self.scaled - 1) // (2 * self.scaled))


def blocks_of(sides: tuple[Side, ...], most_across: int, ranks: int) -> list[Block]:
    """Returns blocks that so many ranks can share evenly, with about `most_across` windows beside one another.

    A block is finished line by line along its first side, so only the other sides decide its memory.
    """
    counts = [len(side.starts) for side in sides]
    parts = [1] * len(sides)
    across = range(1, len(sides))

    def longest() -> int:
        return max(across, key=lambda axis: counts[axis] / parts[axis])

    while math.prod(counts[axis] / parts[axis] for axis in across) > most_across:
        axis = longest()
        if counts[axis] < _FEWEST_WINDOWS * (parts[axis] + 1):
            break
        parts[axis] += 1
    parts[0] = min(counts[0], ranks // math.gcd(ranks, math.prod(parts)))
    while math.prod(parts) < min(ranks, math.prod(counts)):
        parts[longest()] += 1
    return list(product(*(side.cut(count) for side, count in zip(sides, parts, strict=True))))
