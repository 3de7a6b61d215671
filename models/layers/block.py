"""A pre-norm transformer block."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layer_settings import PLAIN, BlockStyle
from ..parallel import Grid, PartitionedLayer, RngKey
from .attention import AttentionContext, ViTSelfAttention2D, first_tokens
from .branch import parts_for
from .dropout import DropPath
from .execution import run_compiled
from .mlp import ViTMLP2D
from .norm import LayerScale2D, norm_named

# cuDNN plans attention anew for each shape, so skipping dropped samples leaves it only this many batch sizes.
ATTENTION_BATCH_SIZES = 4


class ViTBlock2D(PartitionedLayer):
    """Takes and gives [samples, tokens, this column's width]."""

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
        compile: bool = False,
        style: BlockStyle = PLAIN,
    ) -> None:
        super().__init__(grid)
        self.norm1 = norm_named(style.norm_layer, dim, norm_eps, grid).for_whole_width()
        self.attn = ViTSelfAttention2D(
            dim,
            num_heads,
            grid=grid,
            qkv_bias=qkv_bias,
            attn_drop_rate=attn_drop_rate,
            drop_rate=drop_rate,
            norm_eps=norm_eps,
            style=style,
        )
        self.ls1 = LayerScale2D(dim, init_values, grid=grid) if init_values else nn.Identity()
        self.drop_path1 = DropPath(drop_path_rate, grid=grid)
        self.norm2 = norm_named(style.norm_layer, dim, norm_eps, grid).for_whole_width()
        mlp_drop = drop_rate if mlp_drop_rate is None else mlp_drop_rate
        self.mlp = ViTMLP2D(
            dim, mlp_ratio, grid=grid, act_layer=act_layer, drop_rate=mlp_drop, norm_eps=norm_eps, style=style
        )
        mlp_scale = None if style.attn_only_layer_scale else init_values
        self.ls2 = LayerScale2D(dim, mlp_scale, grid=grid) if mlp_scale else nn.Identity()
        self.drop_path2 = DropPath(drop_path_rate, grid=grid)
        self.compiled = compile

    def recompute(self) -> None:
        """From now on the block keeps only its input, and is computed again in the backward pass."""
        for layer in self.modules():
            if isinstance(layer, PartitionedLayer):
                layer.is_recomputed = True

    def halves(self) -> Sequence[list[nn.Module]]:
        if self.compiled or self.is_recomputed:
            return []
        return [[self.norm1, self.attn, self.ls1], [self.norm2, self.mlp, self.ls2]]

    def forward(
        self,
        x: Tensor,
        place: RngKey | None = None,
        class_token_only: bool = False,
        where: AttentionContext | None = None,
    ) -> Tensor:
        """With `class_token_only`, gives the first token alone and skips all work that it does not depend on."""
        place, spread = place or self.locate(x), where.spread if where else None
        # The compiler may drop a collective of which one row has no use, and the others would wait for it.
        all_rows_ask = spread is None or (min(spread.counts) > 0 and not class_token_only)
        if self.compiled and all_rows_ask and not torch.compiler.is_compiling():
            in_parts = spread is not None or (not class_token_only and parts_for(self, x, self.attn.dim, True) > 1)
            return run_compiled(self, ViTBlock2D._pass, x, place, class_token_only, where, in_parts=in_parts)
        return self._pass(x, place, class_token_only, where)

    def _pass(self, x: Tensor, place: RngKey, class_token_only: bool, where: AttentionContext | None) -> Tensor:
        if not self.is_recomputed or not torch.is_grad_enabled():
            return self._residuals(x, place, class_token_only, where)
        in_one_part = parts_for(self, x, self.attn.dim) == 1
        return self.recomputed(lambda x: self._residuals(x, place, class_token_only, where), x, early_stop=in_one_part)

    def _residuals(self, x: Tensor, place: RngKey, class_token_only: bool, where: AttentionContext | None) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.ls1(self.attn(x, place, self.norm1, class_token_only, where))

        def transform(x: Tensor) -> Tensor:
            return self.ls2(self.mlp(x, place, self.norm2))

        asking = x[:, : first_tokens(where.spread if where else None)] if class_token_only else x
        x = self.drop_path1.add_branch(asking, self.attn.together(attend), x, place, self._attention_multiple(x, where))
        return self.drop_path2.add_branch(x, self.mlp.together(transform), x, place)

    def _attention_multiple(self, x: Tensor, where: AttentionContext | None) -> int:
        """Equal parts also keep the shapes few."""
        rope, spread = where or AttentionContext()
        if rope is not None and len(rope) > 1:  # each sample's angles would not follow a choice among the samples
            return len(x)
        parts = parts_for(self, x, self.attn.dim, spread=spread)
        return parts * max(1, -(-x.shape[0] // (ATTENTION_BATCH_SIZES * parts)))
