"""Boxes within an image or a volume."""

import math
from collections.abc import Iterator
from typing import Any

Extent = tuple[slice, ...]  # a start and a stop along each side
_PIXELS_PER_SLAB = 2**22


def box(extent: Extent) -> Any:
    """Returns the index that takes a box from an array's last dimensions."""
    return (..., *extent)


def whole(size: tuple[int, ...]) -> Extent:
    """Returns the box that holds all of an image or a volume."""
    return tuple(slice(0, side) for side in size)


def slabs(size: tuple[int, ...]) -> Iterator[Extent]:
    """Yields boxes of a few million pixels that cover an image or a volume, in order along its first side."""
    length = max(1, _PIXELS_PER_SLAB // math.prod(size[1:]))
    for start in range(0, size[0], length):
        yield (slice(start, min(size[0], start + length)), *whole(size[1:]))
