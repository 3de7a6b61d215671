"""Later ViTs, each as timm's own arguments beside vit2d's."""

from functools import partial
from typing import Literal, get_args, get_origin

import torch
from timm.layers import RmsNorm, SwiGLU, SwiGLUPacked
from timm.models import VisionTransformer
from timm.models.eva import Eva

from vit2d.models import VisionTransformer2D, load_weights

from .reference import AWKWARD, randomised

# Rotary positions need heads of a width that 4 divides. Neither 2 nor 3 divides the heads.
ROTARY = AWKWARD | {"embed_dim": 40, "num_heads": 5, "mlp_ratio": 0.95}
NO_CLASS = {"class_token": False, "global_pool": "avg"}
_SAME = {
    "registers": {"reg_tokens": 2, "global_pool": "avg", "pool_include_prefix": True},
    "registers without positions": {"reg_tokens": 3, "no_embed_class": True, "fc_norm": True},
    "norm before pooling": NO_CLASS | {"fc_norm": False, "qk_norm": True},
    "no norm, no positions": {"final_norm": False, "pos_embed": "none", "global_pool": "avgmax"},
    "attention pooling": NO_CLASS | {"global_pool": "map", "reg_tokens": 1, "act_layer": "gelu_tanh"},
    "inner norms": {"scale_attn_norm": True, "scale_mlp_norm": True, "embed_norm_layer": "layernorm"},
    "rms": {"norm_layer": "rmsnorm", "qk_norm": True, "scale_attn_norm": True, "scale_mlp_norm": True},
    "one head": {"num_heads": 1, "global_pool": "map", "qk_norm": True, "scale_attn_norm": True},
}
_PACKED = {"mlp_ratio": 4.95, "act_layer": "silu", "global_pool": "max"}
_AIM = NO_CLASS | {"fc_norm": False, "qkv_bias": False, "proj_bias": False, "act_layer": "silu", "mlp_ratio": 3.2}
_AIM |= {"norm_layer": "rmsnorm", "embed_norm_layer": "rmsnorm"}
_DINOV3 = {"rope_type": "dinov3", "rope_temperature": 100, "rope_rotate_half": True, "init_values": 0.5}
_DINOV3 |= {"global_pool": "token"}
_PE = {"rope_grid_offset": 1.0, "rope_grid_indexing": "xy", "global_pool": "map", "img_size": (8, 20)}
_PE |= {"attn_pool_num_heads": 2, "attn_pool_mlp_ratio": 1.3, "ref_feat_shape": (3, 4)}
_SAPIENS = {"qk_norm": True, "qkv_fused": False, "attn_only_layer_scale": True} | _DINOV3

VARIANTS = {name: (partial(VisionTransformer, **AWKWARD | same), AWKWARD | same) for name, same in _SAME.items()} | {
    "packed gates": (
        partial(VisionTransformer, **AWKWARD | _PACKED, mlp_layer=SwiGLUPacked),
        AWKWARD | _PACKED | {"mlp_layer": "swiglu_packed"},
    ),
    "aimv2": (partial(VisionTransformer, **AWKWARD | _AIM, mlp_layer=SwiGLU), AWKWARD | _AIM | {"mlp_layer": "swiglu"}),
    "eva02": (
        partial(
            Eva,
            **ROTARY,
            qkv_fused=False,
            swiglu_mlp=True,
            scale_mlp=True,
            scale_attn_inner=True,
            use_rot_pos_emb=True,
            ref_feat_shape=(2, 2),
        ),
        ROTARY
        | {"qkv_fused": False, "key_bias": False, "mlp_layer": "swiglu", "act_layer": "silu", "global_pool": "avg"}
        | {"scale_mlp_norm": True, "scale_attn_norm": True, "rope_type": "cat", "ref_feat_shape": 2},
    ),
    "perception encoder": (
        partial(Eva, **ROTARY | _PE, attn_type="rope", use_rot_pos_emb=True, use_pre_transformer_norm=True),
        ROTARY | _PE | {"rope_type": "cat", "pre_norm": True, "pool_include_prefix": True},
    ),
    "dinov3": (
        partial(
            Eva,
            **ROTARY | _DINOV3,
            use_rot_pos_emb=True,
            use_abs_pos_emb=False,
            num_reg_tokens=4,
            dynamic_img_size=True,
        ),
        ROTARY | _DINOV3 | {"pos_embed": "none", "reg_tokens": 4, "key_bias": False},
    ),
    "sapiens2": (
        partial(
            Eva,
            **ROTARY | _SAPIENS,
            attn_type="rope",
            use_rot_pos_emb=True,
            norm_layer=RmsNorm,
            dynamic_img_size=True,
        ),
        ROTARY | _SAPIENS | {"norm_layer": "rmsnorm"},
    ),
}

# Between them, these have every option of BlockStyle.
OF_BLOCKS = ["one head", "packed gates", "aimv2", "eva02", "dinov3", "sapiens2"]


def other_values(field):
    """Returns every value but the default, for a field that is a flag or a Literal."""
    if get_origin(field.type) is Literal:
        return [value for value in get_args(field.type) if value != field.default]
    return [not field.default] if field.type is bool else []


def variant_pair(grid, name, **options):
    """timm's model and ours with the same weights, in float64."""
    make, arguments = VARIANTS[name]
    reference = randomised(make().double(), scale=0.2)
    model = VisionTransformer2D(grid=grid, dtype=torch.float64, **arguments | options)
    load_weights(model, reference.state_dict(), quiet=True)
    return reference, model
