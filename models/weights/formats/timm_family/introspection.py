"""Builds timm's model on the meta device, and reads off the Architecture fields that leave no key."""

import inspect
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers import GluMlp, RotaryEmbeddingCat, RotaryEmbeddingDinoV3
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....errors import InputError

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "ReLU": "relu", "SiLU": "silu"}
_KNOWN_LAYERS = {
    *_ACTIVATIONS,
    *("VisionTransformer", "Block", "Attention", "Eva", "EvaBlock", "EvaAttention", "AttentionRope"),
    *("PatchEmbed", "Mlp", "GluMlp", "SwiGLU", "LayerScale", "AttentionPoolLatent"),
    *("RotaryEmbeddingCat", "RotaryEmbeddingDinoV3", "LayerNorm", "RmsNorm", "Linear", "Conv2d"),
    *("Dropout", "DropPath", "PatchDropout", "PatchDropoutWithIndices", "Identity", "Sequential", "ModuleList"),
}
_REFUSED_LAYERS = {
    "HybridEmbed": "a convolutional stem",
    "VisionTransformerDistilled": "a distillation token",
    "ParallelScalingBlock": "parallel blocks",
    "ParallelThingsBlock": "parallel blocks",
    "DiffParallelScalingBlock": "parallel blocks with differential attention",
    "DiffAttention": "differential attention",
    "ResPostBlock": "norms after its branches",
    "EvaBlockPostNorm": "norms after its branches",
    "RotaryEmbeddingMixed": "learnt rotary frequencies",
}
_MAX_DEPTH = 128  # the keys tell the depth, so a file's own claim need not be built in full


class _WithoutInitialValues(TorchFunctionMode):
    """Skips the operators of timm's truncated normal. On the meta device they run in Python, and change nothing."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.uniform_, Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_) and args[0].is_meta:
            return args[0]
        return function(*args, **kwargs or {})


def timm_meta_model(name: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Builds timm's model on the meta device."""
    # Only the models' own arguments: others, such as checkpoint_path, would let a file direct create_model.
    known = {key for kind in (VisionTransformer, Eva) for key in inspect.signature(kind.__init__).parameters}
    unknown = sorted(arguments.keys() - (known - {"self", "device", "dtype"}))
    if unknown:
        raise InputError(f"timm's {name} is built with '{unknown[0]}' here, which vit2d does not know")
    depth = {"depth": min(arguments["depth"], _MAX_DEPTH)} if "depth" in arguments else {}
    try:
        with torch.device("meta"), _WithoutInitialValues():
            return timm.create_model(name, **{**arguments, **depth})
    except (AssertionError, RuntimeError, TypeError, KeyError, ZeroDivisionError) as error:
        raise InputError(f"timm cannot build {name} with the arguments in its config.json: {error!r}") from None


def fields_without_keys(name: str, model: Any) -> dict[str, Any]:
    """Returns the fields of a timm model that its state dict does not show. Refuses one that vit2d cannot build."""
    feature = _unknown_layer(model) or _unknown_setting(model)
    if feature:
        raise InputError(f"timm's {name} has {feature}, which vit2d's models do not")
    block = model.blocks[0]
    height, width = model.patch_embed.img_size
    known = {
        "img_size": height if height == width else (height, width),
        "num_heads": block.attn.num_heads,
        "no_embed_class": model.no_embed_class,
        "norm_eps": block.norm1.eps,
        "act_layer": _ACTIVATIONS[type(block.mlp.act).__name__],
        "global_pool": model.global_pool or ("token" if model.cls_token is not None else "avg"),
        # Eva's attention pooling sees every token, and its other kinds only the patches.
        "pool_include_prefix": getattr(model, "pool_include_prefix", model.global_pool == "map"),
    }
    if model.dynamic_img_size:
        known["dynamic_img_size"] = True
    if model.attn_pool is not None:
        heads = model.attn_pool.num_heads
        known["attn_pool_num_heads"] = None if heads == known["num_heads"] else heads
    return known | _rotary_fields(getattr(model, "rope", None))


def _unknown_layer(model: nn.Module) -> str | None:
    for layer in model.modules():
        kind = type(layer).__name__
        if kind in _REFUSED_LAYERS:
            return f"{_REFUSED_LAYERS[kind]} ({kind})"
        if kind not in _KNOWN_LAYERS:
            return f"layers of the kind {kind}"
    return None


def _unknown_setting(model: Any) -> str | None:
    embedding = model.patch_embed
    mlp = model.blocks[0].mlp
    pool = model.attn_pool
    is_padded = any(side % step for side, step in zip(embedding.img_size, embedding.patch_size, strict=True))
    settings = {
        "grouped queries": any(getattr(block.attn, "num_kv_groups", 1) > 1 for block in model.blocks),
        "dynamic_img_pad": embedding.dynamic_img_pad and is_padded,
        "gates in the second half of fc1": isinstance(mlp, GluMlp) and mlp.gate_last,
        "a head on every token": not model.global_pool and model.num_classes > 0,
        "norms with different eps": len({layer.eps for layer in model.modules() if hasattr(layer, "eps")}) > 1,
        "another activation in its attention pooling": pool is not None and type(pool.mlp.act) is not type(mlp.act),
    }
    return next((setting for setting, applies in settings.items() if applies), None)


def _rotary_fields(rope: RotaryEmbeddingCat | RotaryEmbeddingDinoV3 | None) -> dict[str, Any]:
    if rope is None:
        return {"rope_type": "none"}
    reference = getattr(rope, "ref_feat_shape", None)
    return {
        "rope_type": "dinov3" if isinstance(rope, RotaryEmbeddingDinoV3) else "cat",
        "rope_temperature": float(rope.temperature),
        "rope_grid_offset": float(rope.grid_offset),
        "rope_grid_indexing": rope.grid_indexing,
        "rope_rotate_half": rope.rotate_half,
        "ref_feat_shape": None if reference is None else tuple(reference),
    }
