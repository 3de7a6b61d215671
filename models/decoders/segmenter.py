"""A class for every pixel, from a light head on some of a ViT's blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import LayerNorm2D, RowParallelLinear
from ..parallel import Grid, PartitionedLayer, compute_dtype
from ..vit import VisionTransformer2D


class Segmenter(PartitionedLayer):
    """Takes images and gives logits [samples, classes, `band` of the height, width].

    The ranks that share a sample each have a band, of whole patches.

    A token predicts `detail` x `detail` cells of its patch, and the cells are enlarged bilinearly.
    """

    gathered_as_one = False

    def __init__(self, backbone: VisionTransformer2D, classes: int, layers: Sequence[int], detail: int) -> None:
        super().__init__(backbone.grid)
        spec = backbone.architecture
        self.backbone, self.layers, self.detail = backbone, list(layers), detail
        for unread in (backbone.norm, backbone.attn_pool, backbone.fc_norm, *backbone.blocks[max(layers) + 1 :]):
            if unread is not None:
                unread.requires_grad_(False)
        self.decoder = _Head(backbone.grid, spec.embed_dim, classes * detail**2, len(layers), spec.norm_eps)
        self.classes, height = classes, spec.tokens.patch_grid[1]
        of_row = self.grid.token_axis.span(height)
        of_column = self.columns.span(len(of_row))
        self.own_patches = range(of_row.start + of_column.start, of_row.start + of_column.stop)  # along the height
        self.band = slice(self.own_patches.start * spec.patch_size, self.own_patches.stop * spec.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        spec, rows = self.backbone.architecture, self.grid.token_axis
        (_, height, width), patches = (
            spec.tokens.patch_grid,
            self.backbone.spread(spec.tokens.count).within(spec.tokens.prefix),
        )
        outputs = self.backbone.block_slices(images, self.layers)
        cells = self.decoder([output[:, output.shape[1] - len(patches.own) :] for output in outputs])
        needed = [_with_margin(rows.span(height, row), height) for row in range(rows.size)]
        cells = patches.fetch(cells, [range(span.start * width, span.stop * width) for span in needed])
        cells = cells.mT.unflatten(2, (len(needed[rows.index]), width))  # [samples, classes x detail², rows, columns]
        own, first = _with_margin(self.own_patches, height), needed[rows.index].start
        logits = self._enlarged(cells[:, :, own.start - first : own.stop - first])
        return logits[
            :, :, self.band.start - own.start * spec.patch_size : self.band.stop - own.start * spec.patch_size
        ]

    def total(self, of_band: Tensor) -> Tensor:
        """The sum over all bands."""
        return self.grid.token_axis.all_reduce(self.columns.all_reduce_output(of_band))

    def joined(self, of_band: Tensor) -> Tensor:
        """From [samples, band, width] to [samples, height, width]."""
        spec, rows = self.backbone.architecture, self.grid.token_axis
        height = spec.tokens.patch_grid[1]
        whole = of_band.unflatten(1, (len(self.own_patches), spec.patch_size))
        return rows.all_gather(self.columns.all_gather(whole, len(rows.span(height)), dim=1), height, dim=1).flatten(
            1, 2
        )

    def _enlarged(self, cells: Tensor) -> Tensor:
        samples, _, rows, columns = cells.shape
        # pixel_shuffle, which has no gradient for a row without samples
        cells = cells.reshape(samples, self.classes, self.detail, self.detail, rows, columns)
        cells = cells.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)
        cells, patch = cells.to(torch.promote_types(cells.dtype, torch.float32)), self.backbone.architecture.patch_size
        return cells if self.detail == patch else F.interpolate(cells, (rows * patch, columns * patch), mode="bilinear")


def _with_margin(span: range, height: int) -> range:
    """Enlarging reads the next patch on either side. It is never empty."""
    return range(max(span.start - 1, 0), min(span.stop + 1, height))


class _Head(PartitionedLayer):
    """One linear map of the blocks' normalised outputs, side by side."""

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
