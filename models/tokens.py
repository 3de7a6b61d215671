"""The order of a sequence's tokens, selections of them, and the resizing of their position embeddings."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import Tensor


@dataclass(frozen=True)
class TokenLayout:
    """Prefix tokens, of which the class token is the first, and then the patches in the order of `patch_grid`."""

    prefix: int
    patch_grid: tuple[int, int, int]  # along time, height and width

    @property
    def patches(self) -> int:
        return math.prod(self.patch_grid)

    @property
    def count(self) -> int:
        return self.prefix + self.patches

    def prefix_of(self, tokens: Tensor) -> Tensor:
        """Returns the prefix tokens of [samples, tokens, width]."""
        return tokens[:, : self.prefix]

    def patches_of(self, tokens: Tensor) -> Tensor:
        """Returns the patch tokens of [samples, tokens, width]."""
        return tokens[:, self.prefix :]


@dataclass(frozen=True)
class Selection:
    """The tokens that a rank computes: some of the prefix, and then some patches."""

    layout: TokenLayout
    prefix: range
    patches: range | Tensor  # their indices; a tensor is [samples, patches]

    @classmethod
    def within(cls, layout: TokenLayout, span: range, chosen: Tensor | None = None) -> "Selection":
        """Selects a span of all tokens, or of the prefix followed by each sample's `chosen` patches."""
        prefix = range(min(span.start, layout.prefix), min(span.stop, layout.prefix))
        patches = range(max(span.start - layout.prefix, 0), max(span.stop - layout.prefix, 0))
        return cls(layout, prefix, patches if chosen is None else chosen[:, patches.start : patches.stop])

    def of(self, table: Tensor) -> Tensor:
        """Returns [1 or samples, these tokens, width] from a table of [1, all tokens, width]."""
        patches = self.of_patches(self.layout.patches_of(table))
        prefix = table[:, self.prefix.start : self.prefix.stop].expand(len(patches), -1, -1)
        return torch.cat([prefix, patches], dim=1)

    def of_patches(self, table: Tensor) -> Tensor:
        """Returns [1 or samples, these patches, width] from a table of [1, all patches, width]."""
        if isinstance(self.patches, range):
            return table[:, self.patches.start : self.patches.stop]
        return table[0][self.patches]


def resized_positions(
    positions: Tensor, old: tuple[int, ...], new: tuple[int, ...], antialias: bool = True, offset: float = 0.0
) -> Tensor:
    """Resizes [1, tokens, width] to another grid of patches, in at least fp32. Prefix tokens keep their positions.

    With an `offset` it follows DINOv2's own code, which adds that to each side for its scale factor and does not
    antialias.
    """
    old_steps, *old_plane = old
    steps, *plane = new
    prefix = positions.shape[1] - math.prod(old)
    positions = positions.to(torch.promote_types(positions.dtype, torch.float32))
    if not positions.shape[2]:  # a column without any of the width
        return positions.reshape(1, prefix + math.prod(new), 0)
    planes = positions[0, prefix:].unflatten(0, (old_steps, -1))  # [time steps, patches, width]
    if plane != old_plane and offset:
        scale = [(side + offset) / old_side for side, old_side in zip(plane, old_plane, strict=True)]
        planes = F.interpolate(planes.mT.unflatten(2, old_plane), scale_factor=scale, mode="bicubic").flatten(2).mT
    elif plane != old_plane:
        planes = torch.cat(
            [resample_abs_pos_embed(one[None], plane, old_plane, 0, antialias=antialias) for one in planes]
        )
    if steps != old_steps:
        planes = F.interpolate(planes.permute(1, 2, 0), size=steps, mode="linear").permute(2, 0, 1)
    return torch.cat([positions[0, :prefix], planes.flatten(0, 1)])[None]


def select_tokens(tokens: Tensor, chosen: Tensor) -> Tensor:
    """Returns the tokens of [samples, tokens, width] at the indices `chosen`, which is [samples, some tokens]."""
    return tokens.gather(1, chosen[..., None].expand(-1, -1, tokens.shape[2]))
