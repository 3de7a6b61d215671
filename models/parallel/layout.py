"""How a parameter is stored on the grid, initialised and used."""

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
    With several `matrices`, timm has that many tensors, which `shape` joins along dimension 0.
    """

    shape: tuple[int, ...]
    view: tuple[int, ...]
    order: tuple[int, ...]
    by_columns: bool = True
    packed: bool = False
    matrices: int = 1

    @classmethod
    def along_width(cls, *shape: int) -> "Layout":
        """Returns the layout of a tensor whose last dimension is the hidden width, which the columns shard."""
        return cls(shape, (int(np.prod(shape[:-1])), shape[-1]), (0, 1))

    @classmethod
    def repeated_in_columns(cls, *shape: int) -> "Layout":
        """Returns the layout of a tensor that is stored as it is, with a copy in every column."""
        return cls(shape, shape, tuple(range(len(shape))), by_columns=False)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        first, *rest = (self.view[dim] for dim in self.order)
        if self.packed:
            first = (first + 1) // 2
        return (first, *rest)

    def to_stored(self, tensor: Tensor) -> Tensor:
        stored = tensor.reshape(self.view).permute(self.order)
        return pack_nibbles(stored) if self.packed else stored

    def each_to_stored(self, tensors: Tensor) -> Tensor:
        """Does `to_stored` for [count, *shape], without packing."""
        return tensors.reshape(len(tensors), *self.view).permute(0, *(dim + 1 for dim in self.order))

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
    """A constant, a normal distribution with this deviation, or a uniform one with this bound.

    `identity` passes each channel on. It is for a convolution, or for a matrix that is stored as [outputs, inputs].
    With more outputs than inputs, they take the inputs in turn.
    """

    kind: Literal["constant", "normal", "uniform", "identity"] = "constant"
    value: float = 0.0

    def fill(self, shard: Tensor, shape: tuple[int, ...], rows: range, columns: slice, *purpose: int | str) -> None:
        """Writes into `shard` the values at [rows, columns] of a stored tensor of `shape`.

        Each band of rows has a stream of its own, so a rank draws little beyond what it keeps.
        """
        if self.kind == "constant" or not shard.numel():
            shard.fill_(self.value)
            return
        if self.kind == "identity":
            identity = torch.eye(shape[1])[torch.tensor(rows) % shape[1], columns]
            shard.zero_()
            centre = shard[:, :, shape[2] // 2, shape[3] // 2] if len(shape) == 4 else shard
            centre.copy_(identity)
            return
        for start in range(rows.start - rows.start % _ROWS_PER_STREAM, rows.stop, _ROWS_PER_STREAM):
            stop = min(start + _ROWS_PER_STREAM, rows.stop)
            generator = generator_for(*purpose, start)
            size = (stop - start, *shape[1:])
            if self.kind == "normal":
                band = generator.standard_normal(size, dtype=np.float32)
            else:
                band = 2 * generator.random(size, dtype=np.float32) - 1
            first = max(start, rows.start)
            values = band[first - start :, columns] * np.float32(self.value)
            shard[first - rows.start : stop - rows.start] = torch.from_numpy(values)


class Use(Enum):
    """How much of a parameter a column computes with."""

    # What the column stores: its slice, or a copy that all columns use alike.
    STORED = auto()
    # All of [vectors, length]. It is sharded over the columns and all-gathered before use, and its gradient is
    # reduce-scattered. For the norms' weights and one factor of LoRA.
    WHOLE = auto()


@dataclass(frozen=True)
class Declaration:
    """One parameter of a partitioned layer. One with a `dtype` of its own is frozen, and keeps that dtype."""

    layout: Layout
    init: Init = Init()
    use: Use = Use.STORED
    decays: bool = False
    dtype: torch.dtype | None = None
