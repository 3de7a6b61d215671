"""Feature maps whose height is split over the rows that share a sample, and whose channels are split over the columns.

A map is [samples, this column's channels, this row's band of the height, width]. A row fetches the lines beside its
band from its neighbours, so the results are those of the whole map.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import Axis, Declaration, Grid, Init, Layout, PartitionedLayer, SequenceShards, compute_dtype


class Band(NamedTuple):
    """This rank's part of a map."""

    values: Tensor
    shards: SequenceShards  # of the height

    @property
    def size(self) -> tuple[int, int]:
        """The whole map's height and width."""
        return sum(self.shards.counts), self.values.shape[3]

    def holding(self, values: Tensor) -> "Band":
        return Band(values, self.shards)

    def lines(self, wanted: Sequence[range]) -> Tensor:
        """Returns the lines that this row wants. `wanted` has a range for each row."""
        _, channels, _, width = self.values.shape
        lines = self.shards.fetch(self.values.transpose(1, 2).flatten(2), wanted)
        return lines.unflatten(2, (channels, width)).transpose(1, 2)

    def resized(self, size: tuple[int, int], align_corners: bool, shards: SequenceShards | None = None) -> "Band":
        """Resizes bilinearly, as `F.interpolate` would the whole map. By default the rows get even bands."""
        axis = self.shards.axis
        shards = shards or SequenceShards.evenly(axis, size[0])
        if size == self.size and shards == self.shards:
            return self
        if axis.size == 1:
            return Band(F.interpolate(self.values, size, mode="bilinear", align_corners=align_corners), shards)
        height = self.size[0]
        scale = (height - 1) / max(1, size[0] - 1) if align_corners else height / size[0]
        offset = 0.0 if align_corners else scale / 2 - 0.5

        def sources(span: range) -> range:
            first = min(height - 1, max(0, int(span.start * scale + offset) - 1))
            return range(first, min(height, max(first + 1, int(span.stop * scale + offset) + 2)))

        own = shards.own
        lines = self.lines([sources(span) for span in shards.spans])
        lines = F.interpolate(lines, (lines.shape[2], size[1]), mode="bilinear", align_corners=align_corners)
        positions = torch.arange(own.start, own.stop, dtype=torch.float64, device=lines.device) * scale + offset
        positions = positions.clamp(0, height - 1) - sources(own).start
        above = positions.long()
        below = (above + 1).clamp(max=lines.shape[2] - 1)
        shares = (positions - above).to(lines.dtype)[:, None]
        return Band(torch.lerp(lines.index_select(2, above), lines.index_select(2, below), shares), shards)


class BandConv(PartitionedLayer):
    """`nn.Conv2d` that keeps the number of channels, padded by half its kernel. It all-gathers the input's channels."""

    def __init__(
        self, channels: int, kernel: int, init: Init, *, grid: Grid, stride: int = 1, bias: bool = True
    ) -> None:
        super().__init__(grid)
        self.channels = channels
        self.kernel = kernel
        self.stride = stride
        shape = (channels, channels, kernel, kernel)
        self.declare("weight", Declaration(Layout(shape, shape, (1, 0, 2, 3)), init, decays=True))
        if bias:
            self.declare("bias", Declaration(Layout.along_width(channels)))

    def forward(self, band: Band) -> Band:
        weight = self.local("weight").transpose(0, 1)
        bias = self.optional("bias")
        bias = None if bias is None else bias[0]
        axis = band.shards.axis
        margin = self.kernel // 2
        height = band.size[0]
        shards = SequenceShards.evenly(axis, (height - 1) // self.stride + 1)
        if axis.size == 1:
            x = _all_channels(self.columns, band.values, self.channels)
            return Band(F.conv2d(x, weight, bias, self.stride, margin), shards)

        def sources(span: range) -> range:
            """A row without lines computes the first one, since a convolution cannot be empty."""
            span = span or range(1)
            return range(span.start * self.stride - margin, (span.stop - 1) * self.stride + margin + 1)

        wanted = [sources(span) for span in shards.spans]
        lines = band.lines([range(max(0, span.start), min(height, span.stop)) for span in wanted])
        own = wanted[axis.index]
        lines = F.pad(lines, (0, 0, max(0, -own.start), max(0, own.stop - height)))
        x = F.conv2d(_all_channels(self.columns, lines, self.channels), weight, bias, self.stride, (0, margin))
        return Band(x[:, :, : len(shards.own)], shards)


class BandUpConv(PartitionedLayer):
    """`nn.ConvTranspose2d` whose stride is its kernel, and so needs no neighbouring lines."""

    def __init__(self, channels: int, factor: int, *, grid: Grid) -> None:
        super().__init__(grid)
        self.channels = channels
        self.factor = factor
        shape = (channels, channels, factor, factor)
        init = Init("normal", channels**-0.5)
        self.declare("weight", Declaration(Layout(shape, shape, (0, 1, 2, 3)), init, decays=True))
        self.declare("bias", Declaration(Layout.along_width(channels)))

    def forward(self, band: Band) -> Band:
        x = _all_channels(self.columns, band.values, self.channels)
        # As a product, since a convolution cannot take a band without lines.
        x = torch.einsum("sihw,iopq->sohpwq", x, self.local("weight")).flatten(4, 5).flatten(2, 3)
        shards = SequenceShards(band.shards.axis, tuple(self.factor * count for count in band.shards.counts))
        return Band(x + self.local("bias")[0, :, None, None], shards)


def _all_channels(columns: Axis, values: Tensor, channels: int) -> Tensor:
    return columns.all_gather(values.to(compute_dtype(values)), channels, dim=1)
