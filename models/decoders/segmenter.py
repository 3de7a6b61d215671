"""A class for every pixel, from a light head on some of a ViT's blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import InputSplitLinear, LayerNorm2D
from ..parallel import Grid, PartitionedLayer, compute_dtype
from ..vit import VisionTransformer2D


class Segmenter(PartitionedLayer):
    """Takes images and gives logits [samples, classes, height, width], the same in every column.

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

    def forward(self, images: Tensor) -> Tensor:
        spec = self.backbone.architecture
        outputs = self.backbone.block_slices(images, self.layers)
        cells = self.decoder([spec.tokens.patches_of(output) for output in outputs])
        cells = cells.mT.unflatten(2, spec.tokens.patch_grid[1:])  # [samples, classes x detail², rows, columns]
        samples, channels, rows, columns = cells.shape
        # pixel_shuffle, which has no gradient for a row without samples
        cells = cells.reshape(samples, channels // self.detail**2, self.detail, self.detail, rows, columns)
        cells = cells.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)
        cells = cells.to(torch.promote_types(cells.dtype, torch.float32))
        if self.detail == spec.patch_size:
            return cells
        return F.interpolate(cells, spec.image_shape, mode="bilinear")


class _Head(PartitionedLayer):
    """One linear map of the blocks' normalised outputs, side by side."""

    def __init__(self, grid: Grid, width: int, outputs: int, layers: int, eps: float) -> None:
        super().__init__(grid)
        self.norms = nn.ModuleList(LayerNorm2D(width, eps, grid=grid) for _ in range(layers))
        self.linears = nn.ModuleList(
            InputSplitLinear(width, outputs, grid=grid, bias=index == 0) for index in range(layers)
        )

    def forward(self, slices: list[Tensor]) -> Tensor:
        terms = [
            linear(norm(x).to(compute_dtype(x)))
            for norm, linear, x in zip(self.norms, self.linears, slices, strict=True)
        ]
        return self.columns.sum_output(sum(terms[1:], start=terms[0]))
