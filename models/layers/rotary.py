"""Rotary positions: the angles by which attention rotates each token's queries and keys."""

import torch
from timm.layers import create_rope_embed
from torch import Tensor

from ..tokens import TokenLayout

_MAX_TABLES = 8  # for inputs of different sizes


class Rotary:
    """Makes and caches tables of angles. `settings` are those of timm's `create_rope_embed`."""

    def __init__(self, rope_type: str, head_dim: int, **settings: object) -> None:
        self._type = rope_type
        self._head_dim = head_dim
        self._settings = settings
        self._tables: dict[tuple[TokenLayout, torch.dtype, torch.device], Tensor] = {}

    def table(self, layout: TokenLayout, like: Tensor) -> Tensor:
        """Returns [1, tokens, 2 x head width], sines and then cosines, on the device of `like`."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        key = (layout, dtype, like.device)
        if key not in self._tables:
            if len(self._tables) == _MAX_TABLES:
                del self._tables[next(iter(self._tables))]
            with torch.autocast("cpu", enabled=False), torch.device("cpu"):
                self._tables[key] = self._make(layout, dtype).to(like.device)
        return self._tables[key]

    def _make(self, layout: TokenLayout, dtype: torch.dtype) -> Tensor:
        steps, *plane = layout.patch_grid
        settings = self._settings | ({"in_pixels": False} if self._type == "cat" else {})
        rope = create_rope_embed(self._type, self._head_dim, 1, **settings).eval()
        if self._type == "dinov3":  # in timm's float64 models, only this kind has more than fp32's digits
            rope.to(dtype)
        patches = rope.get_embed(plane).to(dtype).repeat(steps, 1)
        # Prefix tokens rotate by an angle of 0. That spares attention cutting them off and joining them again.
        prefix = torch.tensor([0, 1], dtype=dtype).repeat_interleave(self._head_dim).expand(layout.prefix, -1)
        return torch.cat([prefix, patches])[None]
