"""Several tensors with a row for each sample, as one tensor of bytes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 8  # so that any dtype can view its bytes where they are


@dataclass(frozen=True)
class Field:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one sample
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def pack(tensors: dict[str, Tensor]) -> tuple[Tensor, list[Field]]:
    fields, length = [], 0
    for name, tensor in tensors.items():
        fields.append(Field(name, tensor.dtype, tuple(tensor.shape[1:]), length))
        length = -(-fields[-1].stop // _ALIGNMENT) * _ALIGNMENT
    packed = torch.zeros(len(next(iter(tensors.values()))), length, dtype=torch.uint8)
    for name, view in unpack(packed, fields).items():
        view.copy_(tensors[name])
    return packed, fields


def unpack(packed: Tensor, fields: list[Field]) -> dict[str, Tensor]:
    """Views, which cost a device nothing."""
    return {one.name: packed[:, one.start : one.stop].view(one.dtype).view(len(packed), *one.shape) for one in fields}
