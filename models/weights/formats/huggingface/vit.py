"""ViT, whose names DINOv2 and MAE share in part."""

from typing import Any

from ....architecture import Architecture
from ....preprocessing import Preprocessing
from ...contents import Source, Weights
from ..keys import rename_keys
from .family import Family, State, in_blocks, to_transformers_names
from .settings import fields_from_config, with_settings

OUTSIDE_BLOCKS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "layernorm": "norm",
    "classifier": "head",
}
ATTENTION_ON_DISK = {
    "attention.attention.query": "attn.q",
    "attention.attention.key": "attn.k",
    "attention.attention.value": "attn.v",
    "attention.output.dense": "attn.proj",
}
ATTENTION_IN_MEMORY = {f"attention.{part}_proj": f"attn.{part}" for part in "qkv"} | {"attention.o_proj": "attn.proj"}
MLP = {"mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}
_BLOCK_ON_DISK = ATTENTION_ON_DISK | {
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
}
ANY_BLOCK = _BLOCK_ON_DISK | ATTENTION_IN_MEMORY | MLP
_ANY_SPELLING = OUTSIDE_BLOCKS | in_blocks("encoder.layer", ANY_BLOCK) | in_blocks("layers", ANY_BLOCK)
HALF = (0.5, 0.5, 0.5)


def from_vit(source: Source) -> Weights | None:
    if "embeddings.cls_token" not in source.tensors:
        return None
    tensors, unused = rename_keys(source.tensors, _ANY_SPELLING, unused=r"^pooler\.|mask_token$")
    known = fields_from_config(source.config, 1e-12) | {"global_pool": "token", "interpolate_antialias": False}
    weights = Weights("Hugging Face ViT", tensors, known, unused=unused)
    usual = Preprocessing(HALF, HALF, 1.0, "bilinear", True, "transformers")
    return with_settings(weights, source, usual, family_shares_mean=False)  # DINO, DeiT and MAE have these keys too


def _config(spec: Architecture, shared: dict[str, Any]) -> dict[str, Any]:
    return shared | {
        "architectures": ["ViTForImageClassification" if spec.num_classes else "ViTModel"],
        "model_type": "vit",
        "qkv_bias": spec.qkv_bias,
        "intermediate_size": spec.hidden_dim,
    }


def _state(spec: Architecture, state: State) -> State:
    table = OUTSIDE_BLOCKS | in_blocks("encoder.layer", _BLOCK_ON_DISK)
    return to_transformers_names(state, table, "vit." if spec.num_classes else "")


VIT = Family("ViT", lambda spec: {"qkv_bias": spec.qkv_bias}, _config, _state)
