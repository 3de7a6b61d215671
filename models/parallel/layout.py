"""How a parameter is stored on the grid, and how it starts."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .randomness import generator_for

_ROWS_PER_STREAM = 64


@dataclass(frozen=True)
class Layout:
    """stored = tensor.reshape(view).permute(order), where the tensor has timm's `shape`.

    Rows of the grid cut dimension 0 of the stored tensor. Columns cut dimension 1, unless `by_columns` is off.
    A `packed` tensor holds two 4-bit values a byte, paired along dimension 0.
    """

    shape: tuple[int, ...]
    view: tuple[int, ...]
    order: tuple[int, ...]
    by_columns: bool = True
    packed: bool = False

    @classmethod
    def along_width(cls, *shape: int) -> "Layout":
        """For a tensor whose last dimension is the hidden width."""
        return cls(shape, (int(np.prod(shape[:-1])), shape[-1]), (0, 1))

    @classmethod
    def repeated_in_columns(cls, *shape: int) -> "Layout":
        return cls(shape, shape, tuple(range(len(shape))), by_columns=False)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        first, *rest = (self.view[dim] for dim in self.order)
        return (-(-first // 2) if self.packed else first, *rest)

    def to_stored(self, tensor: Tensor) -> Tensor:
        stored = tensor.reshape(self.view).permute(self.order)
        return pack_nibbles(stored) if self.packed else stored

    def from_stored(self, stored: Tensor) -> Tensor:
        if self.packed:
            stored = unpack_nibbles(stored, self.view[self.order[0]])
        return stored.permute(np.argsort(self.order).tolist()).reshape(self.shape).contiguous()


def pack_nibbles(values: Tensor) -> Tensor:
    """Pairs 4-bit values along dimension 0, the first of a pair in the low half of its byte."""
    packed = values[0::2].clone()
    packed[: len(values) // 2] |= values[1::2] << 4
    return packed


def unpack_nibbles(packed: Tensor, count: int) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=1).flatten(0, 1)[:count]


@dataclass(frozen=True)
class Init:
    """A constant, a normal distribution with this deviation, or a uniform one with this bound."""

    kind: Literal["constant", "normal", "uniform"] = "constant"
    value: float = 0.0

    def fill(self, shard: Tensor, shape: tuple[int, ...], rows: range, columns: slice, *purpose: int | str) -> None:
        """Writes into `shard` the values at [rows, columns] of a stored tensor of `shape`.

        Each band of rows has a stream of its own, so a rank draws little beyond what it keeps.
        """
        if self.kind == "constant" or not shard.numel():
            shard.fill_(self.value)
            return
        for start in range(rows.start - rows.start % _ROWS_PER_STREAM, rows.stop, _ROWS_PER_STREAM):
            stop = min(start + _ROWS_PER_STREAM, rows.stop)
            generator, size = generator_for(*purpose, start), (stop - start, *shape[1:])
            if self.kind == "normal":
                band = generator.standard_normal(size, dtype=np.float32)
            else:
                band = 2 * generator.random(size, dtype=np.float32) - 1
            first = max(start, rows.start)
            values = band[first - start :, columns] * np.float32(self.value)
            shard[first - rows.start : stop - rows.start] = torch.from_numpy(values)


class Use(Enum):
    """What a column computes with. Its storage is the layout's matter."""

    STORED = auto()  # what it stores: its slice, or a copy that all columns use alike
    WHOLE = auto()  # all columns' slices of [vectors, length], all-gathered; the gradient is reduce-scattered


@dataclass(frozen=True)
class Declaration:
    """One parameter of a partitioned layer. One with a `dtype` of its own is frozen, and keeps that dtype."""

    layout: Layout
    init: Init = Init()
    use: Use = Use.STORED
    decays: bool = False
    dtype: torch.dtype | None = None
