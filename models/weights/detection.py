"""Detects an architecture from the names and shapes of its tensors."""

import re
from typing import Any

from ..architecture import Architecture, ratio_for
from ..errors import InputError
from .contents import Weights
from .positions import find_position_grid

Shapes = dict[str, tuple[int, ...]]
_UNSUPPORTED = {
    r"^patch_embed\.(backbone|proj\.\d)": "a convolutional stem",
    r"(dist|distillation)_token$": "a distillation token",
    r"\.(lambda_[qk]1|lambda_a|sub_norm)\b": "differential attention",
    r"^blocks\.\d+\.(in_proj|attns)\.": "parallel blocks",
    r"\.attn\.k\.weight$": "grouped queries",
    r"\.attn\.gate\.": "gated attention",
    r"relative_position|rel_pos": "relative position biases",
    r"^rope\.freqs$": "learnt rotary frequencies",
    r"\.lora_[AB]\.": "PEFT's layers (call its merge_and_unload() first)",
}


def detect_architecture(weights: Weights, origin: str) -> None:
    """Adds the fields that the tensors show to the known ones, where the reader has not set them.

    What the tensors only suggest goes to `weights.assumed` or `weights.unsettled`.
    """
    shapes = {name: tensor.shape for name, tensor in weights.tensors.items()}
    weights.unsupported = [
        feature for pattern, feature in _UNSUPPORTED.items() if any(re.search(pattern, name) for name in shapes)
    ]
    detected = _embedding_fields(shapes, origin) | _block_fields(shapes, weights.known_fields.get("mlp_layer"))
    detected["num_classes"] = shapes.get("head.weight", (0,))[0]
    detected["projection_dim"] = shapes.get("projection.weight", (None,))[0]
    weights.known_fields = detected | weights.known_fields
    _detect_pooling(weights, shapes)
    _detect_image_size(weights)
    _assume_fields_without_keys(weights, shapes)


def is_gated(shapes: Shapes) -> bool:
    """Returns whether the MLP's first layer has twice as many outputs as its second has inputs."""
    fc1 = shapes.get("blocks.0.mlp.fc1.weight")
    fc2 = shapes.get("blocks.0.mlp.fc2.weight")
    return fc1 is not None and fc2 is not None and fc1[0] == 2 * fc2[-1]


def _embedding_fields(shapes: Shapes, origin: str) -> dict[str, Any]:
    detected: dict[str, Any] = {
        "class_token": "cls_token" in shapes,
        "reg_tokens": shapes.get("reg_token", (1, 0))[1],
        "mask_token": "mask_token" in shapes,
        "pos_embed": "learn" if "pos_embed" in shapes else "none",
        "pre_norm": "norm_pre.weight" in shapes,
        "embed_norm_layer": _norm_kind(shapes, "patch_embed.norm") or "none",
    }
    kernel = shapes.get("patch_embed.proj.weight")
    if kernel:
        if len(kernel) not in (4, 5) or kernel[-1] != kernel[-2]:
            raise InputError(f"{origin} has a patch embedding of shape {list(kernel)}, and vit2d's has square patches")
        detected |= {"embed_dim": kernel[0], "in_chans": kernel[1], "patch_size": kernel[-1]}
    return detected


def _block_fields(shapes: Shapes, mlp_layer: str | None) -> dict[str, Any]:
    block_keys = {name.split(".", 2)[-1] for name in shapes if name.startswith("blocks.")}
    numbered = (re.match(r"blocks\.(\d+)\.", name) for name in shapes)
    detected: dict[str, Any] = {
        "depth": max((int(match[1]) for match in numbered if match), default=0) + 1,
        "qkv_bias": "attn.qkv.bias" in block_keys or "attn.q_bias" in block_keys,
        "key_bias": "attn.q_bias" not in block_keys,
        "qk_norm": "attn.q_norm.weight" in block_keys,
        "scale_attn_norm": "attn.norm.weight" in block_keys,
        "scale_mlp_norm": "mlp.norm.weight" in block_keys,
        "proj_bias": "attn.proj.bias" in block_keys or "mlp.fc2.bias" in block_keys,
        "init_values": 1.0 if "ls1.gamma" in block_keys else None,
        "attn_only_layer_scale": "ls1.gamma" in block_keys and "ls2.gamma" not in block_keys,
    }
    norm_layer = _norm_kind(shapes, "blocks.0.norm1")
    if norm_layer:
        detected["norm_layer"] = norm_layer
    fc1 = shapes.get("blocks.0.mlp.fc1.weight")
    if fc1:
        detected["mlp_layer"] = mlp_layer or ("swiglu_packed" if is_gated(shapes) else "mlp")
        # timm's ratio counts both halves of a packed fc1, but only one of SwiGLU's two matrices.
        hidden = fc1[0] // 2 if mlp_layer == "swiglu" else fc1[0]
        detected["mlp_ratio"] = ratio_for(hidden, fc1[-1])
    pool_fc1 = shapes.get("attn_pool.mlp.fc1.weight")
    if pool_fc1 and pool_fc1[0] != int(pool_fc1[-1] * detected.get("mlp_ratio", 0)):
        detected["attn_pool_mlp_ratio"] = ratio_for(*pool_fc1)
    return detected


def _detect_pooling(weights: Weights, shapes: Shapes) -> None:
    known = weights.known_fields
    has_fc_norm = "fc_norm.weight" in shapes
    if has_fc_norm and "norm.weight" in shapes:
        weights.unsupported.append("a norm both before and after pooling")
    known["final_norm"] = has_fc_norm or "norm.weight" in shapes
    head = shapes.get("head.weight", ())
    if "attn_pool.latent" in shapes:
        known["global_pool"] = "map"
    elif len(head) == 2 and head[1] == 2 * known.get("embed_dim", 0):
        known["global_pool"] = known.get("global_pool", "token") if known["projection_dim"] else "token_avg"
    elif "global_pool" not in known:
        weights.assumed["global_pool"] = "token" if known["class_token"] and not has_fc_norm else "avg"
    pool = (weights.assumed | known)["global_pool"]
    by_default = Architecture().supposing({"global_pool": pool}).normalises_after_pooling
    known["fc_norm"] = has_fc_norm if known["final_norm"] and has_fc_norm != by_default else None


def _detect_image_size(weights: Weights) -> None:
    known = weights.known_fields
    find_position_grid(weights, known.get("img_size"))
    if weights.position_grid is not None:
        known.setdefault("img_size", weights.position_grid[1] * known["patch_size"])
    elif "pos_embed" not in weights.tensors and "img_size" not in known:
        weights.assumed["img_size"] = Architecture.img_size


def _assume_fields_without_keys(weights: Weights, shapes: Shapes) -> None:
    """Assumes what published models with these keys agree on, and marks the rest as unsettled."""
    known = weights.known_fields
    if "act_layer" not in known and is_gated(shapes):
        weights.assumed["act_layer"] = "silu"
    rotary_sign = None if "rope_type" in known else _sign_of_rotary_positions(known)
    if rotary_sign:
        weights.unsettled["rope_type"] = (
            f"it {rotary_sign}, so it probably has rotary positions, which leave no key. Load its timm name or folder, "
            "or set model.rope_type and the other rope keys"
        )
    elif known["pre_norm"] and not is_gated(shapes):
        weights.assumed["norm_eps"] = 1e-5
        if "act_layer" not in known:
            weights.unsettled["act_layer"] = (
                "it has the keys of CLIP. Set model.act_layer=quick_gelu for OpenAI's, MetaCLIP's and DFN's weights, "
                "or model.act_layer=gelu for LAION's and DataComp's"
            )


def _sign_of_rotary_positions(known: dict[str, Any]) -> str | None:
    if known["pos_embed"] == "none":
        return "has no position embedding"
    if known.get("mlp_layer", "mlp") != "mlp" and not known["key_bias"]:
        return "has the keys of EVA-02"
    if known["pre_norm"] and (known.get("global_pool") == "map" or not known["final_norm"]):
        return "has the keys of the Perception Encoder"
    return None


def _norm_kind(shapes: Shapes, name: str) -> str | None:
    if f"{name}.weight" not in shapes:
        return None
    return "layernorm" if f"{name}.bias" in shapes else "rmsnorm"
