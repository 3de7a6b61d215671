"""SigLIP's vision tower, and the classifier on the mean of its patches."""

from typing import Any

import torch

from ....architecture import Architecture
from ....preprocessing import Preprocessing
from ...contents import Source, Weights
from ..keys import renamed
from .clip import NOT_OF_THE_TOWER, TOWER
from .family import Family, State, named_backwards
from .settings import facts_of, with_settings
from .vit import HALVES

_TABLE = TOWER | {
    "head.probe": "attn_pool.latent",
    "head.attention.in_proj_weight": "attn_pool.qkv.weight",
    "head.attention.in_proj_bias": "attn_pool.qkv.bias",
    "head.attention.out_proj": "attn_pool.proj",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
    "classifier": "head",
}
_USUAL_HEADS = 12  # a saved config leaves out what is at its default


def from_siglip(source: Source) -> Weights | None:
    if "embeddings.patch_embedding.weight" not in source.tensors:
        return None
    averages = "classifier.weight" in source.tensors or "head.probe" not in source.tensors
    tensors, unused = renamed(source.tensors, _TABLE, unused=NOT_OF_THE_TOWER + (r"|^head\." if averages else ""))
    tensors["pos_embed"] = tensors["pos_embed"].reshaped(1, *tensors["pos_embed"].shape)
    width = tensors["pos_embed"].shape[-1]
    for part in () if averages else ("weight", "bias"):
        qkv = tensors.pop(f"attn_pool.qkv.{part}")
        tensors |= {f"attn_pool.q.{part}": qkv.rows(0, width), f"attn_pool.kv.{part}": qkv.rows(width, 3 * width)}
    config = {"hidden_act": "gelu_pytorch_tanh", **source.config.get("vision_config", source.config)}
    if source.config:
        config.setdefault("num_attention_heads", _USUAL_HEADS)
    facts = facts_of(config, 1e-6) | {"global_pool": "avg" if averages else "map", "interpolate_antialias": False}
    weights = Weights("Hugging Face SigLIP", tensors, facts, unused=unused)
    weights.has_text_tower = "logit_scale" in source.tensors
    return with_settings(weights, source, Preprocessing(HALVES, HALVES, 1.0, "bicubic", True, "transformers"))


def _nearest(spec: Architecture) -> dict[str, Any]:
    is_pooled = spec.global_pool == "map"
    nearest = {"class_token": False, "global_pool": "map" if is_pooled else "avg", "fc_norm": False}
    return nearest | ({"num_classes": 0} if is_pooled else {})


def _config(spec: Architecture, shared: dict[str, Any]) -> dict[str, Any]:
    tower = shared | {"model_type": "siglip_vision_model", "intermediate_size": spec.hidden_dim}
    tower["vision_use_head"] = spec.global_pool == "map"
    if spec.num_classes:
        return {"architectures": ["SiglipForImageClassification"], "model_type": "siglip", "vision_config": tower}
    return tower | {"architectures": ["SiglipVisionModel"]}


def _state(spec: Architecture, state: State) -> State:
    state["pos_embed"] = state["pos_embed"][0]
    for part in ("weight", "bias") if spec.global_pool == "map" else ():
        state[f"attn_pool.qkv.{part}"] = torch.cat([state.pop(f"attn_pool.{layer}.{part}") for layer in ("q", "kv")])
    return named_backwards(state, _TABLE, "vision_model.")


SIGLIP = Family("SigLIP", _nearest, _config, _state)
