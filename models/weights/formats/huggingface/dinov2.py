"""DINOv2, with or without registers."""

from typing import Any

import torch
import torch.nn.functional as F

from ....architecture import Architecture
from ....preprocessing import Preprocessing
from ...contents import Source, Weights
from ..keys import rename_keys
from .family import Family, State, in_blocks, to_transformers_names
from .settings import fields_from_config, with_settings
from .vit import ATTENTION_IN_MEMORY, ATTENTION_ON_DISK, MLP, OUTSIDE_BLOCKS

NORMS_AND_SCALES = {
    "norm1": "norm1",
    "norm2": "norm2",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
GATED_IN_MEMORY = {"mlp.gate_proj": "mlp.fc1_g", "mlp.up_proj": "mlp.fc1_x", "mlp.down_proj": "mlp.fc2"}
_GATED_ON_DISK = {"mlp.weights_in": "mlp.fc1", "mlp.weights_out": "mlp.fc2"}
_OUTSIDE_BLOCKS = OUTSIDE_BLOCKS | {"embeddings.register_tokens": "reg_token", "embeddings.mask_token": "mask_token"}
_ANY_BLOCK = NORMS_AND_SCALES | ATTENTION_ON_DISK | ATTENTION_IN_MEMORY | MLP | _GATED_ON_DISK | GATED_IN_MEMORY
_ANY_SPELLING = _OUTSIDE_BLOCKS | in_blocks("encoder.layer", _ANY_BLOCK) | in_blocks("layers", _ANY_BLOCK)
_INTEGER_RATIOS = range(1, 65)


def from_dinov2(source: Source) -> Weights | None:
    if "embeddings.cls_token" not in source.tensors or not any("layer_scale1" in name for name in source.tensors):
        return None
    tensors, _ = rename_keys(source.tensors, _ANY_SPELLING)
    known = fields_from_config(source.config, 1e-6) | {"global_pool": "token", "no_embed_class": "reg_token" in tensors}
    if any(".weights_in." in name or ".gate_proj." in name for name in source.tensors):
        known["act_layer"] = "silu"  # whatever hidden_act says
    known["interpolate_antialias"] = "reg_token" in tensors
    weights = Weights("Hugging Face DINOv2", tensors, known)
    return with_settings(weights, source, Preprocessing(style="transformers"))


def _integer_mlp_ratio(spec: Architecture) -> int | None:
    """Returns the integer `mlp_ratio` that gives the MLP's width, if there is one. DINOv2's config takes no other.

    A gated MLP has two thirds of the plain width, rounded up to a multiple of 8.
    """

    def hidden(ratio: int) -> int:
        plain = spec.embed_dim * ratio
        return plain if spec.mlp_layer == "mlp" else (int(plain * 2 / 3) + 7) // 8 * 8

    return next((ratio for ratio in _INTEGER_RATIOS if hidden(ratio) == spec.hidden_dim), None)


def _closest(spec: Architecture) -> dict[str, Any]:
    closest = {name: getattr(spec, name) for name in ("qkv_bias", "reg_tokens", "mlp_layer")} | {"init_values": 1.0}
    if spec.global_pool == "token_avg":
        closest["global_pool"] = "token_avg"
    if spec.mlp_layer != "mlp":
        closest["act_layer"] = "silu"
    if _integer_mlp_ratio(spec) is None:
        closest["mlp_ratio"] = 0
    return closest


def _config(spec: Architecture, shared: dict[str, Any]) -> dict[str, Any]:
    family = "Dinov2WithRegisters" if spec.reg_tokens else "Dinov2"
    return shared | {
        "architectures": [family + ("ForImageClassification" if spec.num_classes else "Model")],
        "model_type": _model_type(spec),
        "qkv_bias": spec.qkv_bias,
        "mlp_ratio": _integer_mlp_ratio(spec),
        "use_swiglu_ffn": spec.mlp_layer != "mlp",
        **({"num_register_tokens": spec.reg_tokens} if spec.reg_tokens else {}),
    }


def _state(spec: Architecture, state: State) -> State:
    state.setdefault("mask_token", torch.zeros_like(state["cls_token"][0]))
    positions = state["pos_embed"]
    prefix = spec.tokens.prefix
    if spec.no_embed_class:
        state["pos_embed"] = F.pad(positions, (0, 0, 1, 0))
    elif spec.reg_tokens:  # its registers have no positions
        state["reg_token"] = state["reg_token"] + positions[:, 1:prefix]
        state["pos_embed"] = torch.cat([positions[:, :1], positions[:, prefix:]], dim=1)
    if spec.num_classes and spec.global_pool == "token":  # its classifier also reads the mean of the patches
        state["head.weight"] = F.pad(state["head.weight"], (0, spec.embed_dim))
    block = NORMS_AND_SCALES | ATTENTION_ON_DISK | (MLP if spec.mlp_layer == "mlp" else _GATED_ON_DISK)
    table = _OUTSIDE_BLOCKS | in_blocks("encoder.layer", block)
    return to_transformers_names(state, table, f"{_model_type(spec)}." if spec.num_classes else "")


def _model_type(spec: Architecture) -> str:
    return "dinov2_with_registers" if spec.reg_tokens else "dinov2"


DINOV2 = Family("DINOv2", _closest, _config, _state)
