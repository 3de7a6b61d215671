"""Reads torchvision's VisionTransformer."""

from ...preprocessing import Preprocessing
from ..contents import Source, Weights
from .keys import rename_keys

_IN_BLOCK = {
    "ln_1": "norm1",
    "self_attention.in_proj_weight": "attn.qkv.weight",
    "self_attention.in_proj_bias": "attn.qkv.bias",
    "self_attention.out_proj": "attn.proj",
    "ln_2": "norm2",
    "mlp.0": "mlp.fc1",
    "mlp.3": "mlp.fc2",
    "mlp.linear_1": "mlp.fc1",
    "mlp.linear_2": "mlp.fc2",
}
_TABLE = {
    "class_token": "cls_token",
    "conv_proj": "patch_embed.proj",
    "encoder.pos_embedding": "pos_embed",
    "encoder.ln": "norm",
    "heads.head": "head",
    "heads": "head",
    **{f"encoder.layers.encoder_layer_#.{old}": f"blocks.#.{new}" for old, new in _IN_BLOCK.items()},
}


def from_torchvision(source: Source) -> Weights | None:
    if "conv_proj.weight" not in source.tensors:
        return None
    tensors, _ = rename_keys(source.tensors, _TABLE)
    note = "torchvision files record no preprocessing: this is that of its IMAGENET1K_V1 weights"
    known = {"act_layer": "gelu", "norm_eps": 1e-6, "global_pool": "token", "rope_type": "none"}
    return Weights("torchvision", tensors, known, Preprocessing(interpolation="bilinear"), notes=[note])
