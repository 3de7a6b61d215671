"""SigLIP's vision tower, and the classifier on the mean of its patches."""

from typing import Any

import torch

from ....architecture import Architecture
from ....preprocessing import Preprocessing
from ...contents import Source, Weights
from ..keys import rename_keys
from .clip import TOWER, UNUSED_KEYS
from .family import Family, State, to_transformers_names
from .settings import fields_from_config, with_settings
from .vit import HALF

_TABLE = TOWER | {
    "head.probe": "attn_pool.latent",
    "head.attention.in_proj_weight": "attn_pool.qkv.weight",
    "head.attention.in_proj_bias": "attn_pool.qkv.bias",
    "head.attention.out_proj": "attn_pool.proj",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
    "classifier": "head",
}
_DEFAULT_HEADS = 12  # a saved config leaves out what is at its default


def from_siglip(source: Source) -> Weights | None:
    if "embeddings.patch_embedding.weight" not in source.tensors:
        return None
    pools_by_mean = "classifier.weight" in source.tensors or "head.probe" not in source.tensors
    unused_keys = UNUSED_KEYS + (r"|^head\." if pools_by_mean else "")
    tensors, unused = rename_keys(source.tensors, _TABLE, unused=unused_keys)
    tensors["pos_embed"] = tensors["pos_embed"].reshape(1, *tensors["pos_embed"].shape)
    width = tensors["pos_embed"].shape[-1]
    if not pools_by_mean:
        for part in ("weight", "bias"):
            qkv = tensors.pop(f"attn_pool.qkv.{part}")
            tensors[f"attn_pool.q.{part}"] = qkv.rows(0, width)
            tensors[f"attn_pool.kv.{part}"] = qkv.rows(width, 3 * width)
    config = {"hidden_act": "gelu_pytorch_tanh", **source.config.get("vision_config", source.config)}
    if source.config:
        config.setdefault("num_attention_heads", _DEFAULT_HEADS)
    known = fields_from_config(config, 1e-6) | {
        "global_pool": "avg" if pools_by_mean else "map",
        "interpolate_antialias": False,
    }
    weights = Weights("Hugging Face SigLIP", tensors, known, unused=unused)
    weights.has_text_tower = "logit_scale" in source.tensors
    return with_settings(weights, source, Preprocessing(HALF, HALF, 1.0, "bicubic", True, "transformers"))


def _closest(spec: Architecture) -> dict[str, Any]:
    if spec.global_pool == "map":
        return {"class_token": False, "global_pool": "map", "fc_norm": False, "num_classes": 0}
    return {"class_token": False, "global_pool": "avg", "fc_norm": False}


def _config(spec: Architecture, shared: dict[str, Any]) -> dict[str, Any]:
    tower = shared | {"model_type": "siglip_vision_model", "intermediate_size": spec.hidden_dim}
    tower["vision_use_head"] = spec.global_pool == "map"
    if spec.num_classes:
        return {"architectures": ["SiglipForImageClassification"], "model_type": "siglip", "vision_config": tower}
    return tower | {"architectures": ["SiglipVisionModel"]}


def _state(spec: Architecture, state: State) -> State:
    state["pos_embed"] = state["pos_embed"][0]
    if spec.global_pool == "map":
        for part in ("weight", "bias"):
            q = state.pop(f"attn_pool.q.{part}")
            kv = state.pop(f"attn_pool.kv.{part}")
            state[f"attn_pool.qkv.{part}"] = torch.cat([q, kv])
    return to_transformers_names(state, _TABLE, "vision_model.")


SIGLIP = Family("SigLIP", _closest, _config, _state)
