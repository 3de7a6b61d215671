"""DINOv2, with or without registers."""

from typing import Any

import torch
import torch.nn.functional as F

from ....architecture import Architecture
from ....preprocessing import Preprocessing
from ...contents import Source, Weights
from ..keys import renamed
from .family import Family, State, in_blocks, named_backwards
from .settings import facts_of, with_settings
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
_WHOLE_RATIOS = range(1, 65)


def from_dinov2(source: Source) -> Weights | None:
    if "embeddings.cls_token" not in source.tensors or not any("layer_scale1" in name for name in source.tensors):
        return None
    tensors, _ = renamed(source.tensors, _ANY_SPELLING)
    facts = facts_of(source.config, 1e-6) | {"global_pool": "token", "no_embed_class": "reg_token" in tensors}
    if any(".weights_in." in name or ".gate_proj." in name for name in source.tensors):
        facts["act_layer"] = "silu"  # whatever hidden_act says
    facts["interpolate_antialias"] = "reg_token" in tensors
    weights = Weights("Hugging Face DINOv2", tensors, facts)
    if head := tensors.get("head.weight"):
        # Its classifier reads the class token and the mean of the patches. An export gives the latter zeros.
        width = tensors["cls_token"].shape[-1]
        if not head.load()[:, width:].any():
            tensors["head.weight"] = head.then(lambda weight: weight[:, :width], (head.shape[0], width))
    return with_settings(weights, source, Preprocessing(style="transformers"))


def _whole_ratio(spec: Architecture) -> int | None:
    """Its config takes no other. A gated MLP has two thirds of that width, rounded up to a multiple of 8."""

    def hidden(ratio: int) -> int:
        plain = spec.embed_dim * ratio
        return plain if spec.mlp_layer == "mlp" else (int(plain * 2 / 3) + 7) // 8 * 8

    return next((ratio for ratio in _WHOLE_RATIOS if hidden(ratio) == spec.hidden_dim), None)


def _nearest(spec: Architecture) -> dict[str, Any]:
    nearest = {name: getattr(spec, name) for name in ("qkv_bias", "reg_tokens", "mlp_layer")} | {"init_values": 1.0}
    if spec.global_pool == "token_avg":
        nearest["global_pool"] = "token_avg"
    if spec.mlp_layer != "mlp":
        nearest["act_layer"] = "silu"
    if _whole_ratio(spec) is None:
        nearest["mlp_ratio"] = 0
    return nearest


def _config(spec: Architecture, shared: dict[str, Any]) -> dict[str, Any]:
    family = "Dinov2WithRegisters" if spec.reg_tokens else "Dinov2"
    return shared | {
        "architectures": [family + ("ForImageClassification" if spec.num_classes else "Model")],
        "model_type": _model_type(spec),
        "qkv_bias": spec.qkv_bias,
        "mlp_ratio": _whole_ratio(spec),
        "use_swiglu_ffn": spec.mlp_layer != "mlp",
        **({"num_register_tokens": spec.reg_tokens} if spec.reg_tokens else {}),
    }


def _state(spec: Architecture, state: State) -> State:
    state.setdefault("mask_token", torch.zeros_like(state["cls_token"][0]))
    positions, prefix = state["pos_embed"], spec.tokens.prefix
    if spec.no_embed_class:
        state["pos_embed"] = F.pad(positions, (0, 0, 1, 0))
    elif spec.reg_tokens:  # its registers have no positions
        state["reg_token"] = state["reg_token"] + positions[:, 1:prefix]
        state["pos_embed"] = torch.cat([positions[:, :1], positions[:, prefix:]], dim=1)
    if spec.num_classes and spec.global_pool == "token":
        state["head.weight"] = F.pad(state["head.weight"], (0, spec.embed_dim))
    block = NORMS_AND_SCALES | ATTENTION_ON_DISK | (MLP if spec.mlp_layer == "mlp" else _GATED_ON_DISK)
    table = _OUTSIDE_BLOCKS | in_blocks("encoder.layer", block)
    return named_backwards(state, table, f"{_model_type(spec)}." if spec.num_classes else "")


def _model_type(spec: Architecture) -> str:
    return "dinov2_with_registers" if spec.reg_tokens else "dinov2"


DINOV2 = Family("DINOv2", _nearest, _config, _state)
