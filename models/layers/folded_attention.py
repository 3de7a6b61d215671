"""A shortcut for the last block's attention, when only the class token's output is read."""

from dataclasses import fields

import torch
from torch import Tensor, nn

from ..architecture import BlockStyle
from ..parallel import RngKey
from .linear import ColumnParallelLinear

# The options that are known to leave the shortcut right. Any other one turns it off, which costs only a little time.
_FOLDABLE_OPTIONS = frozenset(
    {"norm_layer", "mlp_layer", "scale_mlp_norm", "proj_bias", "qkv_fused", "attn_only_layer_scale", "rope_rotate_half"}
)


def is_foldable(style: BlockStyle, qkv_bias: bool) -> bool:
    """Returns whether `attend_folded` is right for attention of this style."""
    changed = {entry.name for entry in fields(BlockStyle) if getattr(style, entry.name) != entry.default}
    if not qkv_bias:
        changed.discard("key_bias")
    return changed <= _FOLDABLE_OPTIONS


def attend_folded(
    qkv: ColumnParallelLinear, heads: int, head_dim: int, dropout: nn.Module, place: RngKey | None, x: Tensor
) -> Tensor:
    """Computes attention for the first token alone, without the key or value of any token.

    q·(Kx) = (Kᵀq)·x and Σ p(Vx) = V Σ px, so the matrices meet one vector per head. The key's bias adds the same to
    every score and cancels. Takes [samples, tokens, whole width], and returns [samples, 1, heads x head width].
    """
    shape = (heads, 3, head_dim)
    q_weight, k_weight, v_weight = qkv.matrix().unflatten(0, shape).unbind(1)  # each [heads, head width, width]
    bias = qkv.optional("bias")

    query = torch.einsum("bw,hdw->bhd", x[:, 0], q_weight)
    if bias is not None:
        query = query + bias.view(shape)[:, 0]
    folded_query = torch.einsum("bhd,hdw->bhw", query * head_dim**-0.5, k_weight)
    probabilities = dropout((folded_query @ x.mT).softmax(-1), place)  # [samples, heads, tokens]
    output = torch.einsum("bhw,hdw->bhd", probabilities @ x, v_weight)
    if bias is not None:  # after dropout, the probabilities do not add up to 1
        output = output + probabilities.sum(-1, keepdim=True) * bias.view(shape)[:, 2]
    return output.flatten(1)[:, None]
