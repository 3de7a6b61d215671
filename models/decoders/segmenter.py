"""Values for every pixel of an image or a volume, from a linear head or a DPT decoder on some of a ViT's blocks."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import LayerNorm2D, RowParallelLinear, at_least_fp32, skip_tokens
from ..parallel import Axis, Grid, PartitionedLayer, SequenceShards, compute_dtype
from ..vit import VisionTransformer2D
from .dpt import Dpt
from .pixel_bands import PixelBands


class Segmenter(PartitionedLayer):
    """Takes images or volumes, and returns this rank's band of [samples, outputs, (frames,) height, width].

    With the linear head, a token predicts `detail` cells along each side of its patch, which are enlarged linearly.
    A `dpt_width` gives a DPT decoder instead. In a volume it decodes each layer of patches into that layer's frames.
    """

    gathered_as_one = False

    def __init__(
        self,
        backbone: VisionTransformer2D,
        outputs: int,
        layers: Sequence[int],
        detail: int,
        dpt_width: int | None = None,
    ) -> None:
        super().__init__(backbone.grid)
        spec = backbone.architecture
        self.backbone = backbone
        self.outputs = outputs
        self.layers = list(layers)
        self.detail = detail
        self.dpt_width = dpt_width
        self.kernel = (*([spec.tubelet_size] if spec.num_frames else []), spec.patch_size, spec.patch_size)
        self.cells = tuple(min(detail, side) for side in self.kernel)
        self.patch_grid = spec.tokens.patch_grid[-len(self.kernel) :]
        self.bands = PixelBands(self.grid.token_axis, self.columns, self.patch_grid[0], self.kernel[0])
        for unused in (backbone.norm, backbone.attn_pool, backbone.fc_norm, *backbone.blocks[max(layers) + 1 :]):
            if unused is not None:
                unused.requires_grad_(False)
        self.decoder: LinearHead | Dpt
        if dpt_width is None:
            values = outputs * math.prod(self.cells)
            self.decoder = LinearHead(backbone.grid, spec.embed_dim, values, len(layers), spec.norm_eps)
        else:
            values = outputs * math.prod(self.kernel[:-2])
            self.decoder = Dpt(backbone.grid, spec.embed_dim, dpt_width, values, spec.norm_eps)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.backbone.architecture.tokens
        shards = self.backbone.sequence_shards(tokens.count)
        outputs = self.backbone.block_slices(images, self.layers)
        levels = [skip_tokens(output, shards, tokens.prefix)[0] for output in outputs]
        patches = shards.within(tokens.prefix)
        if isinstance(self.decoder, LinearHead):
            return self._enlarged(self.decoder(levels), patches)
        if len(self.kernel) == 2:
            of_row = self.decoder(levels, patches, self.patch_grid, self.kernel[-1])
        else:
            of_row = self._by_layers(levels, patches)
        return self.bands.own(of_row, 2, first_patch=self.bands.rows.span(self.patch_grid[0]).start)

    def _by_layers(self, levels: list[Tensor], patches: SequenceShards) -> Tensor:
        """Runs DPT on this row's layers of a volume's patches, as if each were an image."""
        layers, *plane = self.patch_grid
        bands = SequenceShards.evenly(patches.axis, layers)
        count = len(bands.own)
        images = [self._fetched(level, patches, bands.spans).flatten(2, 3).flatten(0, 1) for level in levels]
        values = self.decoder(images, SequenceShards(Axis(), (math.prod(plane),)), plane, self.kernel[-1])
        values = values.reshape(levels[0].shape[0], count, self.outputs, self.kernel[0], *values.shape[2:])
        return values.transpose(1, 2).flatten(2, 3)

    def _enlarged(self, cells: Tensor, patches: SequenceShards) -> Tensor:
        """Returns this rank's band, from the linear head's [samples, this row's patches, outputs x cells]."""
        rows = self.bands.rows
        length = self.patch_grid[0]
        row_bands = [_with_margin(rows.span(length, row), length) for row in range(rows.size)]
        cells = self._fetched(cells, patches, row_bands)

        # Each column enlarges its own share of the row's band, and cuts off the margin.
        own = _with_margin(self.bands.own_patches, length)
        cells = cells.narrow(1, own.start - row_bands[rows.index].start, len(own))
        grid = (len(own), *self.patch_grid[1:])
        sides = len(grid)
        # This is pixel_shuffle, which itself has no gradient for a row without samples, and takes no volumes.
        cells = cells.unflatten(-1, (self.outputs, *self.cells))
        interleaved = [dim for side in range(sides) for dim in (1 + side, 2 + sides + side)]
        size = [count * cut for count, cut in zip(grid, self.cells, strict=True)]
        values = at_least_fp32(cells.permute(0, 1 + sides, *interleaved).reshape(cells.shape[0], self.outputs, *size))
        if self.cells != self.kernel:
            size = [count * side for count, side in zip(grid, self.kernel, strict=True)]
            values = F.interpolate(values, size, mode="bilinear" if sides == 2 else "trilinear")
        return self.bands.own(values, 2, first_patch=own.start)

    def _fetched(self, tokens: Tensor, patches: SequenceShards, bands: list[range]) -> Tensor:
        """Returns [samples, this row's band, the other sides, width]. A row's tokens need not be those of its band."""
        others = self.patch_grid[1:]
        line = math.prod(others)
        tokens = patches.fetch(tokens, [range(band.start * line, band.stop * line) for band in bands])
        return tokens.unflatten(1, (len(bands[patches.axis.index]), *others))


def _with_margin(span: range, length: int) -> range:
    """Returns `span` with one more patch on either side, which upsampling reads. The result is never empty."""
    return range(max(span.start - 1, 0), min(span.stop + 1, length))


class LinearHead(PartitionedLayer):
    """One linear map of the blocks' normalised outputs, as if they were concatenated."""

    def __init__(self, grid: Grid, width: int, outputs: int, layers: int, eps: float) -> None:
        super().__init__(grid)
        self.norms = nn.ModuleList(LayerNorm2D(width, eps, grid=grid) for _ in range(layers))
        self.linears = nn.ModuleList(
            RowParallelLinear(width, outputs, grid=grid, bias=index == 0) for index in range(layers)
        )

    def forward(self, slices: list[Tensor]) -> Tensor:
        terms = [
            linear(norm(x).to(compute_dtype(x)))
            for norm, linear, x in zip(self.norms, self.linears, slices, strict=True)
        ]
        return self.columns.all_reduce(sum(terms[1:], start=terms[0]))
