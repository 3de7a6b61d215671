"""DINOv3, for which transformers has no classifier."""

import re
from typing import Any

import torch

from ....architecture import Architecture
from ....preprocessing import Preprocessing
from ...contents import LazyTensor, Source, Weights
from ..keys import rename_keys, split_layer
from ..timm_family.reader import DINOV3_FIELDS
from .dinov2 import GATED_IN_MEMORY, NORMS_AND_SCALES
from .family import Family, State, in_blocks, to_transformers_names
from .settings import fields_from_config, with_settings
from .vit import ATTENTION_IN_MEMORY

_OUTSIDE_BLOCKS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.mask_token": "mask_token",
    "embeddings.register_tokens": "reg_token",
    "embeddings.patch_embeddings": "patch_embed.proj",
    "classifier": "head",
}
_MLP = {"mlp.up_proj": "mlp.fc1", "mlp.down_proj": "mlp.fc2"}


def from_dinov3(source: Source) -> Weights | None:
    if "embeddings.patch_embeddings.weight" not in source.tensors:
        return None
    is_gated = any(".gate_proj." in name for name in source.tensors)
    table = (
        _OUTSIDE_BLOCKS | in_blocks("layer", _block_table(is_gated)) | in_blocks("model.layer", _block_table(is_gated))
    )
    tensors, _ = rename_keys(source.tensors, table)
    mask_token = tensors.get("mask_token")
    if mask_token is not None:
        tensors["mask_token"] = mask_token.reshape(1, mask_token.numel)
    if "reg_token" in tensors and not tensors["reg_token"].numel:
        del tensors["reg_token"]
    _complete_biases(tensors)
    config = {"hidden_act": "silu" if is_gated and not source.config else "gelu", **source.config}
    known = fields_from_config(config, 1e-5) | DINOV3_FIELDS | {"norm_eps": config.get("layer_norm_eps", 1e-5)}
    known |= {"rope_temperature": float(config.get("rope_theta", 100)), "mlp_layer": "swiglu" if is_gated else "mlp"}
    if "image_size" in config:
        known.setdefault("img_size", config["image_size"])
    weights = Weights("Hugging Face DINOv3", tensors, known)
    usual = Preprocessing(crop_pct=1.0, interpolation="bilinear", squash=True, style="transformers_float")
    return with_settings(weights, source, usual, family_shares_mean=False)  # its satellite models have another mean


def _block_table(is_gated: bool) -> dict[str, str]:
    return NORMS_AND_SCALES | ATTENTION_IN_MEMORY | (GATED_IN_MEMORY if is_gated else _MLP)


def _complete_biases(tensors: dict[str, LazyTensor]) -> None:
    """Adds zeros for missing biases. DINOv3 can omit attention's last and the MLP's separately, timm only together."""
    layers = [name.removesuffix("weight") for name in tensors if re.search(r"\.(attn\.proj|fc[12])\.weight$", name)]
    if any(f"{layer}bias" in tensors for layer in layers):
        for layer in layers:
            tensors.setdefault(f"{layer}bias", LazyTensor.zeros(tensors[f"{layer}weight"].shape[0]))


def _closest(spec: Architecture) -> dict[str, Any]:
    free = ("qkv_bias", "key_bias", "proj_bias", "reg_tokens", "mlp_layer", "rope_temperature", "norm_eps")
    fixed = DINOV3_FIELDS | {"init_values": 1.0, "pos_embed": "none", "num_classes": 0}
    return fixed | {name: getattr(spec, name) for name in free}


def _config(spec: Architecture, shared: dict[str, Any]) -> dict[str, Any]:
    return shared | {
        "architectures": ["DINOv3ViTModel"],
        "model_type": "dinov3_vit",
        "intermediate_size": spec.hidden_dim,
        "use_gated_mlp": spec.mlp_layer != "mlp",
        "num_register_tokens": spec.reg_tokens,
        "rope_theta": float(spec.rope_temperature),
        "query_bias": spec.qkv_bias,
        "key_bias": spec.qkv_bias and spec.key_bias,
        "value_bias": spec.qkv_bias,
        "proj_bias": spec.proj_bias,
        "mlp_bias": spec.proj_bias,
    }


def _state(spec: Architecture, state: State) -> State:
    state["mask_token"] = state.get("mask_token", torch.zeros_like(state["cls_token"][0]))[None]
    state.setdefault("reg_token", state["cls_token"].new_zeros(1, 0, spec.embed_dim))
    if spec.mlp_layer != "mlp":
        split_layer(state, "fc1", ("fc1_g", "fc1_x"))
    state = {re.sub(r"\.([qv])_bias$", r".\1.bias", name): tensor for name, tensor in state.items()}
    return to_transformers_names(state, _OUTSIDE_BLOCKS | in_blocks("layer", _block_table(spec.mlp_layer != "mlp")))


DINOV3 = Family("DINOv3", _closest, _config, _state)
