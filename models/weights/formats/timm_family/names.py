"""vit2d's layers have the names of timm's `VisionTransformer`, with one matrix for qkv and one for fc1.

timm's `Eva`, DeiT III, DINOv2 and DINOv3 spell a few of them otherwise.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from timm.models.eva import Eva
from torch import Tensor

from ....architecture import Architecture, Role, options
from ...contents import LazyTensor
from ..keys import fuse_layers, split_layer

# The fields that Eva takes under the same name. Its norm_layer must be a class, so a model's name brings that.
EVA_FIELDS = tuple(
    name
    for name in options(Role.SIZE, Role.INPUT, Role.VARIANT)
    if name in inspect.signature(Eva).parameters and name != "norm_layer"
)
# Those that timm's ViT lacks. Eva takes key_bias as `attn_type`.
_ONLY_IN_EVA = ("key_bias", *(name for name in EVA_FIELDS if options()[name].timm is None))
_SPELLINGS = {
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # DINOv2's chunks
    r"^(register|storage)_tokens$": "reg_token",
    r"\.gamma_([12])$": r".ls\1.gamma",
    r"\.attn\.([qkv])_proj\.": r".attn.\1.",
    r"\.attn\.inner_attn_ln\.": ".attn.norm.",
    r"\.mlp\.ffn_ln\.": ".mlp.norm.",
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w1\.": ".mlp.fc1_g.",
    r"\.mlp\.w2\.": ".mlp.fc1_x.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
}


def from_timm_names(tensors: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """Returns the tensors under vit2d's names, and the Architecture fields that their spelling showed."""
    named = {}
    known: dict[str, Any] = {}
    for name, tensor in tensors.items():
        for theirs, ours in _SPELLINGS.items():
            name = re.sub(theirs, ours, name)
        named[name] = tensor
    if "blocks.0.attn.q.weight" in named:
        known["qkv_fused"] = False
    if "blocks.0.mlp.fc1_g.weight" in named:
        known["mlp_layer"] = "swiglu"
    fuse_layers(named)
    return named, known


def is_eva(spec: Architecture) -> bool:
    """Returns whether timm needs its `Eva` class for this model."""
    plain = spec.supposing({name: getattr(Architecture, name) for name in _ONLY_IN_EVA})
    return not spec.qkv_fused or bool(spec.differs_from(plain))


def timm_layer_names(spec: Architecture, layer: str) -> tuple[str, ...]:
    """Returns the names of the layers into which timm splits one of a block's, or that layer's own name."""
    if layer == "qkv" and not spec.qkv_fused:
        return "q_proj", "k_proj", "v_proj"
    is_split = spec.mlp_layer == "swiglu" or (spec.mlp_layer != "mlp" and spec.scale_mlp_norm and is_eva(spec))
    return ("fc1_g", "fc1_x") if layer == "fc1" and is_split else (layer,)


def timm_names(spec: Architecture, state: Mapping[str, Tensor], mask_token: bool = False) -> dict[str, Tensor]:
    """Returns the state dict of timm's model. That has no mask token, so one stays only with `mask_token`."""
    named = {name: tensor for name, tensor in state.items() if mask_token or name != "mask_token"}
    for layer in ("qkv", "fc1"):
        parts = timm_layer_names(spec, layer)
        if len(parts) > 1:
            split_layer(named, layer, parts)
    if is_eva(spec):
        named = {re.sub(r"\.ls([12])\.gamma$", r".gamma_\1", name): tensor for name, tensor in named.items()}
    if not spec.qkv_fused:
        named = {re.sub(r"\.([qv])_bias$", r".\1_proj.bias", name): tensor for name, tensor in named.items()}
    return named
