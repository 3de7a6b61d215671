"""A pre-norm transformer block."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..parallel.grid import Grid
from ..parallel.partitioned import PartitionedLayer
from ..parallel.randomness import Place
from .attention import ViTSelfAttention2D
from .dropout import DropPath
from .mlp import ViTMLP2D
from .norm import LayerNorm2D, LayerScale2D


class ViTBlock2D(PartitionedLayer):
    def __init__(
        self,
        dim: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        *,
        grid: Grid,
        qkv_bias: bool = True,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        mlp_drop_rate: float | None = None,
        drop_path_rate: float = 0.0,
        init_values: float | None = None,
        act_layer: str = "gelu",
        norm_eps: float = 1e-6,
        quantization: str | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(grid)
        self.norm1 = LayerNorm2D(dim, norm_eps, grid=grid)
        self.attn = ViTSelfAttention2D(
            dim,
            num_heads,
            grid=grid,
            qkv_bias=qkv_bias,
            attn_drop_rate=attn_drop_rate,
            drop_rate=drop_rate,
            quantization=quantization,
        )
        self.ls1 = LayerScale2D(dim, init_values, grid=grid) if init_values else nn.Identity()
        self.drop_path1 = DropPath(drop_path_rate, grid=grid)
        self.norm2 = LayerNorm2D(dim, norm_eps, grid=grid)
        mlp_drop = drop_rate if mlp_drop_rate is None else mlp_drop_rate
        self.mlp = ViTMLP2D(
            dim, mlp_ratio, grid=grid, act_layer=act_layer, drop_rate=mlp_drop, quantization=quantization
        )
        self.ls2 = LayerScale2D(dim, init_values, grid=grid) if init_values else nn.Identity()
        self.drop_path2 = DropPath(drop_path_rate, grid=grid)
        self.compiled = compile

    def forward(self, x: Tensor, place: Place | None = None, class_token_only: bool = False) -> Tensor:
        """With `class_token_only`, gives the first token alone and skips all work that it does not depend on."""
        place = place or self.locate(x)
        attend = partial(self._attend, place=place, class_token_only=class_token_only)
        x = self._add(x[:, :1] if class_token_only else x, attend, x, self.drop_path1, place)
        return self._add(x, partial(self._transform, place=place), x, self.drop_path2, place)

    def _attend(self, x: Tensor, place: Place, class_token_only: bool) -> Tensor:
        return self.ls1(self.attn(x, place, self.norm1, class_token_only))

    def _transform(self, x: Tensor, place: Place) -> Tensor:
        return self.ls2(self.mlp(x, place, self.norm2))

    def _add(self, residual: Tensor, branch: partial[Tensor], x: Tensor, drop_path: DropPath, place: Place) -> Tensor:
        # Compiled code wants fixed shapes, so it computes the dropped samples too. One token is not worth compiling.
        if self.compiled and residual.shape[1] > 1:
            compiled: Callable[..., Tensor] = torch.compile(branch.func)
            return residual + drop_path(compiled(x, **branch.keywords), place)
        return drop_path.add_branch(residual, branch, x, place)
