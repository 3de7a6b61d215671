"""Packs a batch's tensors into one tensor of bytes, so that they need one copy and one all-gather."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 8  # so that any dtype can view its bytes where they are


@dataclass(frozen=True)
class Segment:
    """The bytes that one tensor has in each row of the packed tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one sample
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def pack(tensors: dict[str, Tensor]) -> tuple[Tensor, list[Segment]]:
    """Returns uint8 [samples, bytes per sample], and each tensor's place in a row. All have the samples first."""
    segments = []
    row_bytes = 0
    for name, tensor in tensors.items():
        segment = Segment(name, tensor.dtype, tuple(tensor.shape[1:]), start=row_bytes)
        segments.append(segment)
        row_bytes = math.ceil(segment.stop / _ALIGNMENT) * _ALIGNMENT
    samples = len(next(iter(tensors.values())))
    packed = torch.zeros(samples, row_bytes, dtype=torch.uint8)
    for name, view in unpack(packed, segments).items():
        view.copy_(tensors[name])
    return packed, segments


def unpack(packed: Tensor, segments: list[Segment]) -> dict[str, Tensor]:
    """Returns the tensors as views of `packed`, which launches no kernel."""
    return {
        segment.name: packed[:, segment.start : segment.stop].view(segment.dtype).view(len(packed), *segment.shape)
        for segment in segments
    }
