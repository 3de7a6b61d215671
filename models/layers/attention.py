"""Self-attention with whole heads in each column."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import apply_rot_embed_cat
from torch import Tensor, nn

from ..errors import InputError
from ..layer_settings import PLAIN, BlockStyle
from ..parallel import IN_GRAPH, MOST_OVERLAP, Declaration, Grid, Layout, PartitionedLayer, RngKey, SequenceShards
from ..parallel.torch_internals import has_hooks
from .branch import Branch, parts_for
from .dropout import Dropout2D
from .linear import ColumnParallelLinear, RowParallelLinear
from .norm import InnerNorm, norm_named
from .sequence_parallel import attend_across, swap_parts


class AttentionContext(NamedTuple):
    """What attention must know of the tokens that it gets, if they are more than a plain whole sequence."""

    rope: Tensor | None = None  # their rows of a table of `Rotary`: one for all samples, or one for each
    spread: SequenceShards | None = None


def first_tokens(spread: SequenceShards | None) -> int:
    """1 where the sequence's first token is held, and otherwise 0."""
    return 1 if spread is None or spread.axis.index == 0 else 0


def without_attention(query: Tensor, key: Tensor) -> Tensor:
    """For queries without elements, which the fused kernels reject. Every weight must still get a gradient."""
    return query + key.sum(2, keepdim=True)


class ViTSelfAttention2D(PartitionedLayer):
    """Takes and gives [samples, tokens, this column's width].

    Heads need not divide among the columns, and a column may get none.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        grid: Grid,
        qkv_bias: bool = True,
        attn_drop_rate: float = 0.0,
        drop_rate: float = 0.0,
        norm_eps: float = 1e-6,
        style: BlockStyle = PLAIN,
    ) -> None:
        super().__init__(grid)
        if dim % num_heads:
            raise InputError(f"a width of {dim} cannot be cut into {num_heads} heads")
        self.dim, self.head_dim = dim, dim // num_heads
        self.local_heads = len(self.columns.span(num_heads))
        self.rotates_half, self.has_biases_apart = style.rope_rotate_half, qkv_bias and not style.key_bias
        self.qkv = ColumnParallelLinear(
            (dim,), 3 * dim, grid=grid, heads=num_heads, fused=style.qkv_fused, bias=qkv_bias and style.key_bias
        )
        if self.has_biases_apart:
            for name in ("q_bias", "v_bias"):
                self.declare(name, Declaration(Layout((dim,), (1, num_heads, self.head_dim), (0, 1, 2))))
        self.q_norm = self.k_norm = self.norm = None
        if style.qk_norm:
            self.q_norm, self.k_norm = (
                norm_named(style.norm_layer, self.head_dim, norm_eps, grid).for_whole_width() for _ in range(2)
            )
        self.attn_drop = Dropout2D(attn_drop_rate, grid=grid)
        if style.scale_attn_norm:
            self.norm = InnerNorm(dim, norm_eps, grid, style.norm_layer == "layernorm", num_heads)
        self.proj = RowParallelLinear(dim, dim, grid=grid, heads=num_heads, bias=style.proj_bias)
        self.proj_drop = Dropout2D(drop_rate, grid=grid)

    def forward(
        self,
        x: Tensor,
        place: RngKey | None = None,
        norm: nn.Module | None = None,
        class_token_only: bool = False,
        where: AttentionContext | None = None,
    ) -> Tensor:
        """`norm` is called first. With `class_token_only`, only the first token asks, and is given back."""
        parts = 1 if class_token_only else parts_for(self, x, self.dim, spread=where.spread if where else None)
        if class_token_only and where is None and self.can_fold():
            folded = partial(self._attend_folded, place)
            branch = Branch(self, self.dim, norm, folded, lambda mixed, _: mixed, self.proj, mixes_tokens=True)
        else:
            widen = self._widen_without_key_bias if self.has_biases_apart else self.qkv
            core = partial(self._attend, place, class_token_only, where or AttentionContext(), parts)
            branch = Branch(self, self.dim, norm, widen, core, self.proj, mixes_tokens=True)
        return self.proj_drop(branch.run(x, parts), place)

    def _widen_without_key_bias(self, x: Tensor) -> Tensor:
        query, value = self.local("q_bias"), self.local("v_bias")  # each [1, heads, head width]
        return self.qkv(x, torch.stack([query, torch.zeros_like(query), value], dim=2))

    def _attend(
        self, place: RngKey | None, class_token_only: bool, where: AttentionContext, parts: int, qkv: Tensor, part: int
    ) -> Tensor:
        heads = qkv.unflatten(-1, (self.local_heads, 3, self.head_dim)).unbind(3)
        query, key, value = (head.transpose(1, 2) for head in heads)  # each [samples, heads, tokens, head width]
        rope, spread = where
        if class_token_only:
            query = query[:, :, : first_tokens(spread)]
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        if rope is not None and qkv.numel():
            angles = (rope if len(rope) == 1 or len(rope) == len(qkv) else rope.tensor_split(parts)[part])[:, None]
            query = apply_rot_embed_cat(query, angles[:, :, : query.shape[2]], self.rotates_half)
            key = apply_rot_embed_cat(key, angles, self.rotates_half)
        if spread is None or not len(qkv) or not self.local_heads:  # the last two hold for all rows of a spread
            mixed = self._core(place, part, query, key, value).transpose(1, 2).flatten(2)
        else:
            asking = spread.within(0, 1) if class_token_only else spread
            core = partial(self._core, place, part)
            mixed = attend_across(query, key, value, asking, spread, core, swap_parts(self, key, spread))
        return mixed if self.norm is None else self.norm(mixed)

    def _core(
        self, place: RngKey | None, part: int, query: Tensor, key: Tensor, value: Tensor, heads_part: int = 0
    ) -> Tensor:
        if not query.numel():
            return without_attention(query, key)
        if not self.attn_drop.active:
            return F.scaled_dot_product_attention(query, key, value)
        if place is IN_GRAPH:
            return F.scaled_dot_product_attention(query, key, value, dropout_p=self.attn_drop.rate)
        return self._attend_seeded(query, key, value, place, part + MOST_OVERLAP * heads_part)

    @torch.compiler.disable
    def _attend_seeded(self, query: Tensor, key: Tensor, value: Tensor, place: RngKey | None, part: int) -> Tensor:
        with self.attn_drop.seeded(query, place, part):
            return F.scaled_dot_product_attention(query, key, value, dropout_p=self.attn_drop.rate)

    def can_fold(self) -> bool:
        """The folded form reads qkv's weights without calling it, so nothing may depend on that call."""
        if self.has_biases_apart or self.k_norm is not None or self.norm is not None:
            return False
        plain = (
            type(self.qkv) is ColumnParallelLinear and self.qkv.fsdp_group is self.fsdp_group and self.qkv.lora is None
        )
        return plain and (torch.compiler.is_compiling() or not has_hooks(self.qkv))

    def _attend_folded(self, place: RngKey | None, x: Tensor) -> Tensor:
        """Attention for the first token alone, which needs no key or value of any token.

        q·(Kx) = (Kᵀq)·x and Σ p(Vx) = V Σ px, so the matrices meet one vector a head. The key's bias adds the same
        to every score and cancels.
        """
        heads = (self.local_heads, 3, self.head_dim)
        to_query, to_key, to_value = self.qkv.matrix().unflatten(0, heads).unbind(1)  # each [heads, head width, width]
        biases = self.qkv.optional("bias")
        query = torch.einsum("bw,hdw->bhd", x[:, 0], to_query)
        if biases is not None:
            query = query + biases.view(heads)[:, 0]
        probe = torch.einsum("bhd,hdw->bhw", query * self.head_dim**-0.5, to_key)
        attention = self.attn_drop((probe @ x.mT).softmax(-1), place)  # [samples, heads, tokens]
        mixed = torch.einsum("bhw,hdw->bhd", attention @ x, to_value)
        if biases is not None:
            mixed = mixed + attention.sum(-1, keepdim=True) * biases.view(heads)[:, 2]
        return mixed.flatten(1)[:, None]
