"""From pixels to tokens."""

import math

import torch
from torch import Tensor

from ..errors import InputError
from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, RngKey
from ..tokens import Selection, resized_positions
from .dropout import Dropout2D
from .linear import ColumnParallelLinear
from .norm import LayerNorm2D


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
        norm: LayerNorm2D | None = None,
    ) -> None:
        super().__init__(grid)
        extent = (img_size, img_size) if isinstance(img_size, int) else tuple(img_size)
        self.kernel: tuple[int, ...] = (patch_size, patch_size)
        if num_frames is not None:
            extent = (num_frames, *extent)
            self.kernel = (tubelet_size, *self.kernel)
        self.input_shape = (in_chans, *extent)
        self.num_patches = math.prod(size // step for size, step in zip(extent, self.kernel, strict=True))
        init = Init("uniform", (in_chans * math.prod(self.kernel)) ** -0.5)  # a convolution's default
        self.proj = ColumnParallelLinear((in_chans, *self.kernel), embed_dim, grid=grid, bias=bias, init=init)
        self.norm = norm

    def forward(self, images: Tensor, selection: Selection | None = None) -> Tensor:
        """Returns [samples, patches, this column's width].

        With a `selection`, only its patches are read, from images of its layout's size.
        """
        if selection is None and tuple(images.shape[1:]) != self.input_shape:
            raise InputError(f"this model takes samples of shape {self.input_shape}, not {tuple(images.shape[1:])}")
        ndim = len(self.kernel)
        dtype = self.own_fsdp_group().dtype
        patches = self.columns.all_reduce_gradient(images)
        if selection is None:
            patches = patches.to(dtype)
        for dim, step in enumerate(self.kernel, start=2):
            patches = patches.unfold(dim, step, step)
        patches = patches.movedim(1, 1 + ndim)  # [samples, *positions, channels, *kernel]
        if selection is None:
            tokens = self.proj(patches.flatten(1 + ndim).flatten(1, ndim))
        else:
            tokens = self.proj(_select_patches(patches, selection.patches, ndim).flatten(2).to(dtype))
        return tokens if self.norm is None else self.norm(tokens)


def _select_patches(patches: Tensor, numbers: range | Tensor, ndim: int) -> Tensor:
    """Returns [samples, these patches, channels, *kernel], without copying the others."""
    if isinstance(numbers, range):
        numbers = torch.arange(numbers.start, numbers.stop, device=patches.device)[None]
    coordinates = []
    for length in reversed(patches.shape[1 : 1 + ndim]):
        coordinates.append(numbers % length)
        numbers = numbers // length
    return patches[torch.arange(len(patches), device=patches.device)[:, None], *reversed(coordinates)]


class ViTTokenFuser2D(PartitionedLayer):
    """Puts the class token and registers before [samples, patches, this column's width], and adds learnt positions."""

    parameters_belong_to_parent = True

    def __init__(
        self,
        num_patches: int,
        embed_dim: int,
        *,
        grid: Grid,
        drop_rate: float = 0.0,
        class_token: bool = True,
        reg_tokens: int = 0,
        pos_embed: str = "learn",
        no_embed_class: bool = False,
        patch_grid: tuple[int, int, int] | None = None,
        mask_token: bool = False,
        interpolate_antialias: bool = True,
        interpolate_offset: float = 0.0,
    ) -> None:
        super().__init__(grid)
        counts = {"cls_token": int(class_token), "reg_token": reg_tokens}
        self.prefix = [name for name, count in counts.items() if count]
        self.no_embed_class = no_embed_class
        for name in self.prefix:
            self.declare(name, Declaration(Layout.along_width(1, counts[name], embed_dim), Init("normal", 1e-6)))
        if pos_embed == "learn":
            positions = num_patches if no_embed_class else num_patches + sum(counts.values())
            self.declare("pos_embed", Declaration(Layout.along_width(1, positions, embed_dim), Init("normal", 0.02)))
        if mask_token:  # only masked pretraining reads it, and unfreezes it
            self.declare("mask_token", Declaration(Layout.along_width(1, embed_dim)))
            self.get_parameter("mask_token").requires_grad_(False)
        self.patch_grid = patch_grid  # the one that the positions were learnt for
        self.interpolate_antialias = interpolate_antialias
        self.interpolate_offset = interpolate_offset
        self.pos_drop = Dropout2D(drop_rate, grid=grid)

    def forward(
        self,
        patches: Tensor,
        place: RngKey | None = None,
        selection: Selection | None = None,
        masked: Tensor | None = None,
    ) -> Tensor:
        """Returns [samples, tokens, this column's width]. A `selection` limits both the patches and the tokens.

        The mask token replaces the patches that are true in `masked`, which is [samples, all patches].
        """
        tokens = patches
        if masked is not None:
            is_masked = masked[..., None] if selection is None else selection.of_patches(masked[..., None])
            tokens = torch.where(is_masked, self.local("mask_token"), tokens)
        positions = self._positions(selection)
        if torch.is_autocast_enabled(tokens.device.type):
            tokens = tokens.float()  # the residual stream stays in fp32, as it does in timm
        if positions is not None and self.no_embed_class:
            tokens = tokens + positions
        if self.prefix:
            prefix = [self.local(name) for name in self.prefix]
            if selection is not None:
                prefix = [torch.cat(prefix)[selection.prefix.start : selection.prefix.stop]]
            tokens = torch.cat([*(part.expand(tokens.shape[0], -1, -1) for part in prefix), tokens], dim=1)
        if positions is not None and not self.no_embed_class:
            tokens = tokens + positions
        return self.pos_drop(tokens, place)

    def _positions(self, selection: Selection | None) -> Tensor | None:
        """Returns the learnt positions of the selected tokens, resized if the image has another size."""
        positions = self.optional("pos_embed")
        if positions is None or selection is None:
            return positions
        positions = positions[None]
        if self.patch_grid is not None and self.patch_grid != selection.layout.patch_grid:
            grids = (self.patch_grid, selection.layout.patch_grid)
            resized = resized_positions(positions, *grids, self.interpolate_antialias, self.interpolate_offset)
            positions = resized.to(positions.dtype)
        return selection.of_patches(positions) if self.no_embed_class else selection.of(positions)
