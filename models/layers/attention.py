"""Multi-head self-attention, with whole heads in each column."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import apply_rot_embed_cat
from torch import Tensor, nn

from ..architecture import PLAIN, BlockStyle
from ..errors import InputError
from ..parallel import IN_GRAPH, MAX_OVERLAP, Declaration, Grid, Layout, PartitionedLayer, RngKey, SequenceShards
from ..parallel.torch_internals import has_hooks
from .branch import Branch, count_parts
from .dropout import Dropout2D
from .folded_attention import attend_folded, is_foldable
from .linear import ColumnParallelLinear, RowParallelLinear
from .norm import InnerNorm, create_norm
from .sequence_parallel import count_head_parts, first_token_slice, sequence_parallel_attention


class AttentionContext(NamedTuple):
    """What attention must know of its tokens, beside their values. None means that a field does not apply."""

    rope: Tensor | None = None  # rotary angles, [1 or samples, tokens, 2 x head width]
    shards: SequenceShards | None = None  # how sequence parallelism splits the tokens


WHOLE_SEQUENCE = AttentionContext()


class ViTSelfAttention2D(PartitionedLayer):
    """Takes and returns [samples, tokens, this column's width].

    The columns need not divide the heads, and a column may get none.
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
        self.dim = dim
        self.head_dim = dim // num_heads
        self.local_heads = len(self.columns.span(num_heads))
        self.rotates_half = style.rope_rotate_half
        self._has_qv_bias = qkv_bias and not style.key_bias
        self._is_foldable = is_foldable(style, qkv_bias)

        self.qkv = ColumnParallelLinear(
            (dim,), 3 * dim, grid=grid, heads=num_heads, fused=style.qkv_fused, bias=qkv_bias and style.key_bias
        )
        if self._has_qv_bias:
            by_head = Layout((dim,), (1, num_heads, self.head_dim), (0, 1, 2))
            self.declare("q_bias", Declaration(by_head))
            self.declare("v_bias", Declaration(by_head))
        self.q_norm = None
        self.k_norm = None
        if style.qk_norm:
            self.q_norm = create_norm(style.norm_layer, self.head_dim, norm_eps, grid).for_whole_width()
            self.k_norm = create_norm(style.norm_layer, self.head_dim, norm_eps, grid).for_whole_width()
        self.attn_drop = Dropout2D(attn_drop_rate, grid=grid)
        self.norm = None
        if style.scale_attn_norm:
            self.norm = InnerNorm(dim, norm_eps, grid, centred=style.norm_layer == "layernorm", groups=num_heads)
        self.proj = RowParallelLinear(dim, dim, grid=grid, heads=num_heads, bias=style.proj_bias)
        self.proj_drop = Dropout2D(drop_rate, grid=grid)

    def forward(
        self,
        x: Tensor,
        place: RngKey | None = None,
        norm: nn.Module | None = None,
        class_token_only: bool = False,
        context: AttentionContext = WHOLE_SEQUENCE,
    ) -> Tensor:
        """Computes `proj(attend(qkv(norm(x))))`, between an all-gather and a reduce-scatter of the width.

        With `class_token_only`, the first token is the only query, and the only output.
        """
        if class_token_only and self.can_fold(context):
            return self._forward_folded(x, place, norm)
        parts = 1 if class_token_only else count_parts(self, x, self.dim, shards=context.shards)
        attend = partial(self._attend, place, class_token_only, context, parts)
        branch = Branch(self, self.dim, norm, self._project_qkv, attend, self.proj, mixes_tokens=True)
        return self.proj_drop(branch.run(x, parts), place)

    def _project_qkv(self, x: Tensor) -> Tensor:
        if not self._has_qv_bias:
            return self.qkv(x)
        q_bias = self.local("q_bias")  # [1, heads, head width]
        v_bias = self.local("v_bias")
        return self.qkv(x, torch.stack([q_bias, torch.zeros_like(q_bias), v_bias], dim=2))

    def _attend(
        self,
        place: RngKey | None,
        class_token_only: bool,
        context: AttentionContext,
        parts: int,
        qkv: Tensor,
        part: int,
    ) -> Tensor:
        """Takes one part's queries, keys and values, and returns [samples, queries, local heads x head width]."""
        rope, shards = context
        query, key, value = qkv.unflatten(-1, (self.local_heads, 3, self.head_dim)).unbind(3)
        query = query.transpose(1, 2)  # [samples, heads, tokens, head width]
        key = key.transpose(1, 2)
        value = value.transpose(1, 2)
        if class_token_only:
            query = query[:, :, first_token_slice(shards)]

        if self.q_norm is not None and self.k_norm is not None:
            query = self.q_norm(query)
            key = self.k_norm(key)
        if rope is not None and qkv.numel():
            if len(rope) != 1 and len(rope) != len(qkv):  # each sample has its own angles, and this part has only some
                rope = rope.tensor_split(parts)[part]
            angles = rope[:, None]
            query = apply_rot_embed_cat(query, angles[:, :, : query.shape[2]], self.rotates_half)
            key = apply_rot_embed_cat(key, angles, self.rotates_half)

        # If this row has no samples or no heads, neither have the rows that share its sequence.
        if shards is None or not len(qkv) or not self.local_heads:
            output = self._kernel(place, part, query, key, value).transpose(1, 2).flatten(2)
        else:
            q_shards = shards.within(0, 1) if class_token_only else shards
            kernel = partial(self._kernel, place, part)
            head_parts = count_head_parts(self, key, shards)
            output = sequence_parallel_attention(query, key, value, q_shards, shards, kernel, head_parts)
        return output if self.norm is None else self.norm(output)

    def _kernel(
        self, place: RngKey | None, part: int, query: Tensor, key: Tensor, value: Tensor, head_part: int = 0
    ) -> Tensor:
        """Calls scaled dot-product attention. Under dropout, each part of the samples and heads has its own masks."""
        if not self.attn_drop.active or not query.numel():
            return scaled_dot_product(query, key, value)
        if place is IN_GRAPH:  # seeded before the graph
            return scaled_dot_product(query, key, value, self.attn_drop.rate)
        return self._seeded_kernel(place, part + MAX_OVERLAP * head_part, query, key, value)

    @torch.compiler.disable
    def _seeded_kernel(self, place: RngKey | None, part: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with self.attn_drop.seeded(query, place, part):
            return scaled_dot_product(query, key, value, self.attn_drop.rate)

    def can_fold(self, context: AttentionContext = WHOLE_SEQUENCE) -> bool:
        """Returns whether `attend_folded` computes this layer's output for the class token."""
        if not self._is_foldable or any(entry is not None for entry in context):
            return False
        # It reads qkv's weights without calling qkv, so no layer may have been added, replaced, adapted or hooked.
        if self.k_norm is not None or self.norm is not None or type(self.qkv) is not ColumnParallelLinear:
            return False
        if self.qkv.lora is not None or self.qkv.fsdp_group is not self.fsdp_group:
            return False
        return torch.compiler.is_compiling() or not has_hooks(self.qkv)

    def _forward_folded(self, x: Tensor, place: RngKey | None, norm: nn.Module | None) -> Tensor:
        attend = partial(attend_folded, self.qkv, self.local_heads, self.head_dim, self.attn_drop, place)
        branch = Branch(self, self.dim, norm, attend, lambda output, _: output, self.proj, mixes_tokens=True)
        return self.proj_drop(branch.run(x, parts=1), place)


def scaled_dot_product(query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0) -> Tensor:
    """Calls torch's attention, except on empty queries, which its fused kernels reject."""
    if not query.numel():
        return query + key.sum(2, keepdim=True)  # every weight must still get a gradient
    return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p)
