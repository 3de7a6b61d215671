"""How a block differs from the first ViT's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockStyle:
    """These are fields of `Architecture` too, which docs/models.md explains."""

    norm_layer: str = "layernorm"
    mlp_layer: str = "mlp"
    qk_norm: bool = False
    scale_attn_norm: bool = False
    scale_mlp_norm: bool = False
    proj_bias: bool = True
    key_bias: bool = True
    qkv_fused: bool = True
    attn_only_layer_scale: bool = False
    rope_rotate_half: bool = False


PLAIN = BlockStyle()
