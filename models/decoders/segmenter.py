"""A class for every pixel, from a linear head or a DPT decoder on some of a ViT's blocks."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import LayerNorm2D, RowParallelLinear, at_least_fp32, skip_tokens
from ..parallel import Grid, PartitionedLayer, compute_dtype
from ..vit import VisionTransformer2D
from .dpt import Dpt


class Segmenter(PartitionedLayer):
    """Takes images and returns logits [samples, classes, `band` of the height, width].

    The ranks that share a sample each have a horizontal band of the image, in whole patches.
    With the linear head, a token predicts `detail` x `detail` cells of its patch, which are enlarged bilinearly.
    A `dpt_width` gives a DPT decoder instead.
    """

    gathered_as_one = False

    def __init__(
        self,
        backbone: VisionTransformer2D,
        classes: int,
        layers: Sequence[int],
        detail: int,
        dpt_width: int | None = None,
    ) -> None:
        super().__init__(backbone.grid)
        spec = backbone.architecture
        self.backbone = backbone
        self.classes = classes
        self.layers = list(layers)
        self.detail = detail
        for unused in (backbone.norm, backbone.attn_pool, backbone.fc_norm, *backbone.blocks[max(layers) + 1 :]):
            if unused is not None:
                unused.requires_grad_(False)
        self.decoder: LinearHead | Dpt
        if dpt_width is None:
            self.decoder = LinearHead(backbone.grid, spec.embed_dim, classes * detail**2, len(layers), spec.norm_eps)
        else:
            self.decoder = Dpt(backbone.grid, spec.embed_dim, dpt_width, classes, spec.norm_eps)
        of_row = self.grid.token_axis.span(spec.tokens.patch_grid[1])
        of_column = self.columns.span(len(of_row))
        self.own_patches = range(of_row.start + of_column.start, of_row.start + of_column.stop)  # along the height
        self.band = slice(self.own_patches.start * spec.patch_size, self.own_patches.stop * spec.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        spec = self.backbone.architecture
        rows = self.grid.token_axis
        _, height, width = spec.tokens.patch_grid
        prefix = spec.tokens.prefix
        shards = self.backbone.sequence_shards(spec.tokens.count)
        outputs = self.backbone.block_slices(images, self.layers)
        levels = [skip_tokens(output, shards, prefix)[0] for output in outputs]
        if isinstance(self.decoder, Dpt):
            of_row = self.decoder(levels, shards.within(prefix), (height, width), spec.patch_size)
            top = rows.span(height).start * spec.patch_size
            return of_row[:, :, self.band.start - top : self.band.stop - top]
        cells = self.decoder(levels)

        # A row's tokens need not be those of its band, so the rows exchange cells.
        row_bands = [_with_margin(rows.span(height, row), height) for row in range(rows.size)]
        cells = shards.within(prefix).fetch(cells, [range(band.start * width, band.stop * width) for band in row_bands])
        row_band = row_bands[rows.index]
        cells = cells.mT.unflatten(2, (len(row_band), width))  # [samples, classes x detail², band's height, width]

        # Each column upsamples its own share of the row's band, and cuts off the margin.
        own = _with_margin(self.own_patches, height)
        logits = self._upsample(cells[:, :, own.start - row_band.start : own.stop - row_band.start])
        top = own.start * spec.patch_size
        return logits[:, :, self.band.start - top : self.band.stop - top]

    def all_reduce_bands(self, of_band: Tensor) -> Tensor:
        """Returns the sum over all bands, on every rank that shares the sample."""
        return self.grid.token_axis.all_reduce(self.columns.all_reduce_output(of_band))

    def all_gather_bands(self, of_band: Tensor) -> Tensor:
        """Returns [samples, height, width] from each rank's [samples, band, width]."""
        spec = self.backbone.architecture
        rows = self.grid.token_axis
        height = spec.tokens.patch_grid[1]
        by_patch = of_band.unflatten(1, (len(self.own_patches), spec.patch_size))
        of_row = self.columns.all_gather(by_patch, len(rows.span(height)), dim=1)
        return rows.all_gather(of_row, height, dim=1).flatten(1, 2)

    def _upsample(self, cells: Tensor) -> Tensor:
        """Returns logits for each pixel, from [samples, classes x detail², height, width] in patches."""
        samples, _, height, width = cells.shape
        patch_size = self.backbone.architecture.patch_size
        # This is pixel_shuffle, which itself has no gradient for a row without samples.
        cells = cells.reshape(samples, self.classes, self.detail, self.detail, height, width)
        cells = at_least_fp32(cells.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3))
        if self.detail == patch_size:
            return cells
        return F.interpolate(cells, (height * patch_size, width * patch_size), mode="bilinear")


def _with_margin(span: range, height: int) -> range:
    """Returns `span` with one more patch on either side, which upsampling reads. The result is never empty."""
    return range(max(span.start - 1, 0), min(span.stop + 1, height))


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
