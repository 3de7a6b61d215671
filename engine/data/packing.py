"""Packs a batch's tensors into one tensor of bytes, so that they need one copy and one all-gather."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 8  # so that any dtype can view its bytes where they are


@dataclass(frozen=True)
class Field:
    """The bytes that one tensor has in each row of the packed tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one sample
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def pack(tensors: dict[str, Tensor]) -> tuple[Tensor, list[Field]]:
    """Returns uint8 [samples, bytes per sample], and each tensor's place in a row. All have the samples first."""
    fields = []
    row_bytes = 0
    for name, tensor in tensors.items():
        field = Field(name, tensor.dtype, tuple(tensor.shape[1:]), start=row_bytes)
        fields.append(field)
        row_bytes = math.ceil(field.stop / _ALIGNMENT) * _ALIGNMENT
    samples = len(next(iter(tensors.values())))
    packed = torch.zeros(samples, row_bytes, dtype=torch.uint8)
    for name, view in unpack(packed, fields).items():
        view.copy_(tensors[name])
    return packed, fields


def unpack(packed: Tensor, fields: list[Field]) -> dict[str, Tensor]:
    """Returns the tensors as views of `packed`, which launches no kernel."""
    return {
        field.name: packed[:, field.start : field.stop].view(field.dtype).view(len(packed), *field.shape)
        for field in fields
    }
