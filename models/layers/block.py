"""A pre-norm transformer block."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from ..architecture import PLAIN, BlockStyle
from ..parallel import Grid, PartitionedLayer, RngKey
from .attention import AttentionContext, ViTSelfAttention2D
from .branch import count_parts
from .drop_path import DropPath
from .execution import compiled_and_checkpointed
from .mlp import ViTMLP2D
from .norm import LayerScale2D, create_norm
from .sequence_parallel import first_token_slice

# cuDNN plans attention anew for each shape, so skipping dropped samples leaves it only this many batch sizes.
ATTENTION_BATCH_SIZES = 4


class ViTBlock2D(PartitionedLayer):
    """Attention and an MLP, each with a norm before it. Takes and returns [samples, tokens, this column's width]."""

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
        self.dim = dim
        self.compiled = compile
        if mlp_drop_rate is None:
            mlp_drop_rate = drop_rate
        mlp_init_values = None if style.attn_only_layer_scale else init_values

        self.norm1 = create_norm(style.norm_layer, dim, norm_eps, grid).for_whole_width()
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

        self.norm2 = create_norm(style.norm_layer, dim, norm_eps, grid).for_whole_width()
        self.mlp = ViTMLP2D(
            dim, mlp_ratio, grid=grid, act_layer=act_layer, drop_rate=mlp_drop_rate, norm_eps=norm_eps, style=style
        )
        self.ls2 = LayerScale2D(dim, mlp_init_values, grid=grid) if mlp_init_values else nn.Identity()
        self.drop_path2 = DropPath(drop_path_rate, grid=grid)

    @compiled_and_checkpointed
    def forward(self, x: Tensor, place: RngKey, class_token_only: bool, context: AttentionContext) -> Tensor:
        """Computes `x + drop_path1(ls1(attn(norm1(x))))`, and then the same with the MLP.

        Only `x` is required. `place` keys the random masks. With `class_token_only`, the block returns the first token
        alone, and skips all work that it does not depend on.
        """

        # Each branch gets its norm as an argument, to run it after the all-gather. Drop-path gets the branch as a
        # function, to skip the samples that it drops. `together` keeps a branch's weights gathered while it runs.
        @self.attn.together
        def attention(x: Tensor) -> Tensor:
            return self.ls1(self.attn(x, place, self.norm1, class_token_only, context))

        @self.mlp.together
        def mlp(x: Tensor) -> Tensor:
            return self.ls2(self.mlp(x, place, self.norm2))

        residual = x[:, first_token_slice(context.shards)] if class_token_only else x
        x = self.drop_path1.add_branch(residual, attention, x, place, self._attention_batch_multiple(x, context))
        return self.drop_path2.add_branch(x, mlp, x, place)

    def recompute(self, selective: bool = False) -> None:
        """Turns on activation checkpointing: the block keeps only its input, and runs again in the backward pass.

        If `selective`, it keeps what its matrix products and attention give, and redoes its norms and activation.
        """
        if selective:
            self.attn.recomputes_selectively = True
            self.mlp.recomputes_selectively = True
            return
        for layer in self.modules():
            if isinstance(layer, PartitionedLayer):
                layer.is_recomputed = True

    def halves(self) -> Sequence[list[nn.Module]]:
        """Returns the layers of the two branches, if each branch may be an FSDP group."""
        if self.compiled or self.is_recomputed:
            return []
        return [[self.norm1, self.attn, self.ls1], [self.norm2, self.mlp, self.ls2]]

    def _attention_batch_multiple(self, x: Tensor, context: AttentionContext) -> int:
        """Returns the multiple to which drop-path rounds up attention's batch, so that it sees few shapes."""
        if context.rope is not None and len(context.rope) > 1:
            return len(x)  # each sample has its own angles, which would not follow a choice among the samples
        parts = count_parts(self, x, self.dim, shards=context.shards)
        return parts * max(1, math.ceil(x.shape[0] / (ATTENTION_BATCH_SIZES * parts)))
