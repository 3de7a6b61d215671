"""From pixels to tokens."""

import math

import torch
from torch import Tensor

from ..errors import InputError
from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, Place
from .dropout import Dropout2D
from .linear import OutputSplitLinear, quantize_outline


class ViTPatchEmbedding2D(PartitionedLayer):
    """timm's strided `Conv2d` over [samples, channels, height, width], as one matrix product.

    With `num_frames` it is a `Conv3d` over [samples, channels, frames, height, width], `tubelet_size` frames deep.
    """

    def __init__(
        self,
        img_size: int | tuple[int, int] = 224,
        patch_size: int = 16,
        in_chans: int = 3,
        embed_dim: int = 768,
        *,
        grid: Grid,
        num_frames: int | None = None,
        tubelet_size: int = 1,
        bias: bool = True,
        quantization: str | None = None,
    ) -> None:
        super().__init__(grid)
        extent = (img_size, img_size) if isinstance(img_size, int) else tuple(img_size)
        self.kernel: tuple[int, ...] = (patch_size, patch_size)
        if num_frames is not None:
            extent, self.kernel = (num_frames, *extent), (tubelet_size, *self.kernel)
        self.input_shape = (in_chans, *extent)
        self.num_patches = math.prod(size // step for size, step in zip(extent, self.kernel, strict=True))
        init = Init("uniform", (in_chans * math.prod(self.kernel)) ** -0.5)  # a convolution's default
        self.proj = OutputSplitLinear((in_chans, *self.kernel), embed_dim, grid=grid, bias=bias, init=init)
        quantize_outline(self, quantization)

    def forward(self, images: Tensor) -> Tensor:
        if tuple(images.shape[1:]) != self.input_shape:
            raise InputError(f"this model takes samples of shape {self.input_shape}, not {tuple(images.shape[1:])}")
        patches = self.columns.share_input(images).to(self.own_unit().dtype)
        for dim, step in enumerate(self.kernel, start=2):
            patches = patches.unfold(dim, step, step)
        rank = len(self.kernel)  # patches is [samples, channels, *positions, *kernel]
        return self.proj(patches.movedim(1, 1 + rank).flatten(1 + rank).flatten(1, rank))


class ViTTokenFuser2D(PartitionedLayer):
    """Puts the class token before [samples, patches, this column's width] and adds the position embedding."""

    parameters_belong_to_parent = True

    def __init__(self, num_patches: int, embed_dim: int, *, grid: Grid, drop_rate: float = 0.0) -> None:
        super().__init__(grid)
        self.declare("cls_token", Declaration(Layout.along_width(1, 1, embed_dim), Init("normal", 1e-6)))
        self.declare("pos_embed", Declaration(Layout.along_width(1, num_patches + 1, embed_dim), Init("normal", 0.02)))
        self.pos_drop = Dropout2D(drop_rate, grid=grid)

    def forward(self, patches: Tensor, place: Place | None = None) -> Tensor:
        tokens = torch.cat([self.local("cls_token").expand(len(patches), -1, -1), patches], dim=1)
        if torch.is_autocast_enabled(tokens.device.type):
            tokens = tokens.float()  # the residual stream stays in fp32, as it does in timm
        return self.pos_drop(tokens + self.local("pos_embed"), place)
