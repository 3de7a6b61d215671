"""The decoder of the Dense Prediction Transformer (DPT), which fuses four blocks' outputs from coarse to fine.

It is transformers' neck and segmentation head, with the class token ignored and without the head's batch norm.
"""

from collections.abc import Sequence
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..layers import Band, BandConv, BandUpConv, LayerNorm2D, RowParallelLinear, at_least_fp32
from ..parallel import Grid, Init, PartitionedLayer, SequenceShards, compute_dtype

DPT_LEVELS = 4
_IDENTITY = Init("identity")
_RELU_MARGIN = 4.0  # added before the last ReLU and taken off after it, so that negative values pass too


class Dpt(PartitionedLayer):
    """Takes each level's patches, and returns `outputs` values for each pixel of this row's band, in all columns.

    All levels have `width` channels. The convolutions start as the identity, and the residual branches at zero, so the
    decoder starts nearly linear.
    """

    def __init__(self, grid: Grid, embed_dim: int, width: int, outputs: int, eps: float) -> None:
        super().__init__(grid)
        if not grid.column_axis.span(width, grid.cols - 1):
            raise InputError(f"a DPT decoder of width {width} is too narrow for {grid.cols} columns")
        levels = range(DPT_LEVELS)
        self.width = width
        self.norms = nn.ModuleList(LayerNorm2D(embed_dim, eps, grid=grid) for _ in levels)
        self.projections = nn.ModuleList(RowParallelLinear(embed_dim, width, grid=grid) for _ in levels)
        self.resizers = nn.ModuleList(
            [
                BandUpConv(width, 4, grid=grid),
                BandUpConv(width, 2, grid=grid),
                nn.Identity(),
                BandConv(width, 3, _IDENTITY, grid=grid, stride=2),
            ]
        )
        self.convs = nn.ModuleList(BandConv(width, 3, _IDENTITY, grid=grid, bias=False) for _ in levels)
        self.fusions = nn.ModuleList(_Fusion(grid, width, has_skip=level > 0) for level in levels)
        self.conv = BandConv(width, 3, _IDENTITY, grid=grid, bias=False)
        self.pred = RowParallelLinear(width, outputs, grid=grid)

    def start_with_class_channels(self) -> None:
        """Makes the last layer start as the identity too, so that each output has a channel of its own.

        Adam then scales a rare class's gradient by itself, as in a linear head. In shared channels the common classes
        drown it. With more outputs than channels, several share one. The decoder must not be sharded yet.
        """
        for projection in self.projections:
            cast(RowParallelLinear, projection).set_init("weight", Init("normal", 0.002))
        cast(_Fusion, self.fusions[-1]).projection.set_init("bias", Init("constant", _RELU_MARGIN))
        self.pred.set_init("weight", _IDENTITY)
        self.pred.set_init("bias", Init("constant", -_RELU_MARGIN))

    def forward(self, levels: list[Tensor], patches: SequenceShards, plane: Sequence[int], patch_size: int) -> Tensor:
        """Each level is [samples, this row's `patches`, this column's width], of a `plane` of patches."""
        height, width = plane
        bands = SequenceShards.evenly(patches.axis, height)
        maps = []
        for tokens, norm, project, resize, conv in zip(
            levels, self.norms, self.projections, self.resizers, self.convs, strict=True
        ):
            x = self.columns.reduce_scatter(project(norm(tokens).to(compute_dtype(tokens))))
            x = patches.fetch(x, [range(span.start * width, span.stop * width) for span in bands.spans])
            maps.append(conv(resize(Band(x.mT.unflatten(2, (len(bands.own), width)), bands))))

        fused = self.fusions[0](maps.pop())
        for fusion in self.fusions[1:]:
            fused = fusion(fused, maps.pop())
        fused = self.conv(fused)
        x = self.columns.all_reduce(self.pred(F.relu(fused.values).movedim(1, -1)))
        values = fused.holding(at_least_fp32(x).movedim(-1, 1))
        values = values.resized((2 * values.size[0], 2 * values.size[1]), align_corners=True)
        in_pixels = SequenceShards(bands.axis, tuple(patch_size * count for count in bands.counts))
        result: Tensor = values.resized((height * patch_size, width * patch_size), False, in_pixels).values
        return result


class _Residual(PartitionedLayer):
    def __init__(self, grid: Grid, width: int) -> None:
        super().__init__(grid)
        self.conv1 = BandConv(width, 3, Init("normal", (9 * width) ** -0.5), grid=grid)
        self.conv2 = BandConv(width, 3, Init(), grid=grid)

    def forward(self, band: Band) -> Band:
        x = self.conv1(band.holding(F.relu(band.values)))
        x = self.conv2(x.holding(F.relu(x.values)))
        return band.holding(band.values + x.values)


class _Fusion(PartitionedLayer):
    """Adds a finer level to the coarser ones, and doubles the size."""

    def __init__(self, grid: Grid, width: int, has_skip: bool) -> None:
        super().__init__(grid)
        self.skip = _Residual(grid, width) if has_skip else None
        self.residual = _Residual(grid, width)
        self.projection = BandConv(width, 1, _IDENTITY, grid=grid)

    def forward(self, band: Band, finer: Band | None = None) -> Band:
        if self.skip is not None and finer is not None:
            band = band.holding(band.values + self.skip(finer.resized(band.size, align_corners=False)).values)
        # The projection commutes with the resize, and costs a quarter before it.
        projected: Band = self.projection(self.residual(band))
        return projected.resized((2 * band.size[0], 2 * band.size[1]), align_corners=True)
