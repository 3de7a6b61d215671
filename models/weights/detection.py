"""Reading an architecture off the names and shapes of its tensors."""

import re
from typing import Any

from ..architecture import Architecture, ratio_for
from ..errors import InputError
from .contents import Weights
from .positions import find_position_grid

Shapes = dict[str, tuple[int, ...]]
_OBSTACLES = {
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


def is_gated(shapes: Shapes) -> bool:
    fc1, fc2 = shapes.get("blocks.0.mlp.fc1.weight"), shapes.get("blocks.0.mlp.fc2.weight")
    return fc1 is not None and fc2 is not None and fc1[0] == 2 * fc2[-1]


def complete(weights: Weights) -> None:
    """Adds what the tensors show to `weights.facts`, and what they only suggest to `assumed` or `unsettled`."""
    shapes = {name: tensor.shape for name, tensor in weights.tensors.items()}
    weights.obstacles = [kind for key, kind in _OBSTACLES.items() if any(re.search(key, name) for name in shapes)]
    seen = _of_embedding(shapes, weights.origin) | _of_blocks(shapes, weights.facts.get("mlp_layer"))
    blocks = {int(found[1]) for name in shapes if (found := re.match(r"blocks\.(\d+)\.", name))}
    seen |= {
        "depth": max(blocks, default=0) + 1,
        "num_classes": shapes.get("head.weight", (0,))[0],
        "projection_dim": shapes.get("projection.weight", (None,))[0],
    }
    weights.facts = facts = seen | weights.facts
    _settle_pooling(weights, shapes)
    find_position_grid(weights, facts.get("img_size"))
    if weights.position_grid is not None:
        facts.setdefault("img_size", weights.position_grid[1] * facts["patch_size"])
    elif "pos_embed" not in shapes and "img_size" not in facts:
        weights.assumed["img_size"] = Architecture.img_size
    if "act_layer" not in facts and is_gated(shapes):
        weights.assumed["act_layer"] = "silu"
    if "rope_type" not in facts and (reason := _sign_of_rotary_positions(facts)):
        weights.unsettled["rope_type"] = (
            f"it {reason}, so it probably has rotary positions, which leave no key. Load its timm name or folder, "
            "or set model.rope_type and the other rope keys"
        )
    elif facts["pre_norm"] and not is_gated(shapes):
        weights.assumed["norm_eps"] = 1e-5
        if "act_layer" not in facts:
            weights.unsettled["act_layer"] = (
                "it has the keys of CLIP. Set model.act_layer=quick_gelu for OpenAI's, MetaCLIP's and DFN's weights, "
                "or model.act_layer=gelu for LAION's and DataComp's"
            )


def _of_embedding(shapes: Shapes, origin: str) -> dict[str, Any]:
    seen: dict[str, Any] = {
        "class_token": "cls_token" in shapes,
        "reg_tokens": shapes.get("reg_token", (1, 0))[1],
        "mask_token": "mask_token" in shapes,
        "pos_embed": "learn" if "pos_embed" in shapes else "none",
        "pre_norm": "norm_pre.weight" in shapes,
        "embed_norm_layer": _kind_of_norm(shapes, "patch_embed.norm") or "none",
    }
    if kernel := shapes.get("patch_embed.proj.weight"):
        if len(kernel) not in (4, 5) or kernel[-1] != kernel[-2]:
            raise InputError(f"{origin} has a patch embedding of shape {list(kernel)}, and vit2d's has square patches")
        seen |= {"embed_dim": kernel[0], "in_chans": kernel[1], "patch_size": kernel[-1]}
    return seen


def _of_blocks(shapes: Shapes, mlp_layer: str | None) -> dict[str, Any]:
    within = {name.split(".", 2)[-1] for name in shapes if name.startswith("blocks.")}
    seen: dict[str, Any] = {
        "qkv_bias": "attn.qkv.bias" in within or "attn.q_bias" in within,
        "key_bias": "attn.q_bias" not in within,
        "qk_norm": "attn.q_norm.weight" in within,
        "scale_attn_norm": "attn.norm.weight" in within,
        "scale_mlp_norm": "mlp.norm.weight" in within,
        "proj_bias": "attn.proj.bias" in within or "mlp.fc2.bias" in within,
        "init_values": 1.0 if "ls1.gamma" in within else None,
        "attn_only_layer_scale": "ls1.gamma" in within and "ls2.gamma" not in within,
    }
    if norm := _kind_of_norm(shapes, "blocks.0.norm1"):
        seen["norm_layer"] = norm
    if fc1 := shapes.get("blocks.0.mlp.fc1.weight"):
        seen["mlp_layer"] = mlp_layer or ("swiglu_packed" if is_gated(shapes) else "mlp")
        seen["mlp_ratio"] = ratio_for(fc1[0] // 2 if mlp_layer == "swiglu" else fc1[0], fc1[-1])
    pooling = shapes.get("attn_pool.mlp.fc1.weight")
    if pooling and pooling[0] != int(pooling[-1] * seen.get("mlp_ratio", 0)):
        seen["attn_pool_mlp_ratio"] = ratio_for(*pooling)
    return seen


def _settle_pooling(weights: Weights, shapes: Shapes) -> None:
    facts, is_after = weights.facts, "fc_norm.weight" in shapes
    if is_after and "norm.weight" in shapes:
        weights.obstacles.append("a norm both before and after pooling")
    facts["final_norm"] = is_after or "norm.weight" in shapes
    if "attn_pool.latent" in shapes:
        facts["global_pool"] = "map"
    elif len(head := shapes.get("head.weight", ())) == 2 and head[1] == 2 * facts.get("embed_dim", 0):
        facts["global_pool"] = facts.get("global_pool", "token") if facts["projection_dim"] else "token_avg"
    elif "global_pool" not in facts:
        weights.assumed["global_pool"] = "token" if facts["class_token"] and not is_after else "avg"
    usual = Architecture().supposing({"global_pool": (weights.assumed | facts)["global_pool"]}).normalises_after_pooling
    facts["fc_norm"] = is_after if facts["final_norm"] and is_after != usual else None


def _sign_of_rotary_positions(facts: dict[str, Any]) -> str | None:
    if facts["pos_embed"] == "none":
        return "has no position embedding"
    if facts.get("mlp_layer", "mlp") != "mlp" and not facts["key_bias"]:
        return "has the keys of EVA-02"
    if facts["pre_norm"] and (facts.get("global_pool") == "map" or not facts["final_norm"]):
        return "has the keys of the Perception Encoder"
    return None


def _kind_of_norm(shapes: Shapes, name: str) -> str | None:
    if f"{name}.weight" not in shapes:
        return None
    return "layernorm" if f"{name}.bias" in shapes else "rmsnorm"
