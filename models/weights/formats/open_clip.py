"""Reads the vision tower of open_clip's files, and of OpenAI's CLIP, which has the same keys."""

from typing import Any

import torch

from ...errors import InputError
from ...preprocessing import Preprocessing
from ..contents import Source, Weights
from .keys import rename_keys

_IN_BLOCK = {
    "ln_1": "norm1",
    "attn.in_proj_weight": "attn.qkv.weight",
    "attn.in_proj_bias": "attn.qkv.bias",
    "attn.out_proj": "attn.proj",
    "ls_1": "ls1",
    "ln_2": "norm2",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
    "ls_2": "ls2",
}
_TABLE = {
    "conv1": "patch_embed.proj",
    "class_embedding": "cls_token",
    "positional_embedding": "pos_embed",
    "ln_pre": "norm_pre",
    "ln_post": "norm",
    "proj": "projection.weight",
    **{f"transformer.resblocks.#.{old}": f"blocks.#.{new}" for old, new in _IN_BLOCK.items()},
}
# Settings of `vision_cfg` that change the function, and that vit2d's models follow only at these values.
_FIXED = {
    "no_ln_pre": False,
    "attentional_pool": False,
    "global_average_pool": False,
    "pool_type": "tok",
    "act_kwargs": None,
    "norm_kwargs": None,
}


def from_open_clip(source: Source) -> Weights | None:
    if "class_embedding" not in source.tensors:
        return None
    tensors, _ = rename_keys(source.tensors, _TABLE)
    tensors["cls_token"] = tensors["cls_token"].reshape(1, 1, *tensors["cls_token"].shape)
    tensors["pos_embed"] = tensors["pos_embed"].reshape(1, *tensors["pos_embed"].shape)
    projection = tensors.get("projection.weight")
    if projection is not None:
        tensors["projection.weight"] = projection.map(torch.t, projection.shape[::-1])
    known = {"norm_eps": 1e-5, "global_pool": "token", "rope_type": "none"}
    weights = Weights("open_clip", tensors, known)
    if "token_embedding.weight" in source.wrapper_tensors or "text_projection" in source.wrapper_tensors:
        weights.lost_head = "vit2d runs a text tower only from a folder in transformers' format"
        weights.unused += source.wrapper_tensors
        source.wrapper_tensors.clear()
    if "model_cfg" in source.open_clip_config:
        weights.known_fields |= _fields_from_config(source.open_clip_config["model_cfg"], source)
        weights.preprocessing = _preprocessing(source.open_clip_config.get("preprocess_cfg", {}))
    return weights


def _fields_from_config(model: dict[str, Any], source: Source) -> dict[str, Any]:
    """Returns the Architecture fields that open_clip's `model_cfg` settles."""
    vision = model["vision_cfg"]
    for name, value in _FIXED.items():
        if (vision.get(name) or value) != value:
            raise InputError(f"{source.origin} is a CLIP with {name}={vision[name]}, which vit2d does not read")
    width = vision.get("width", 768)
    size = vision.get("image_size", 224)
    source.require_width(width, source.tensors["class_embedding"].shape[0], "open_clip_config.json")
    return {
        "num_heads": width // vision.get("head_width", 64),
        "act_layer": "quick_gelu" if model.get("quick_gelu") else "gelu",
        "img_size": size if isinstance(size, int) else tuple(size),
    }


def _preprocessing(settings: dict[str, Any]) -> Preprocessing | None:
    mode = settings.get("resize_mode", "shortest")
    if "mean" not in settings or mode not in ("shortest", "squash"):
        return None
    interpolation = "bilinear" if settings.get("interpolation") == "bilinear" else "bicubic"
    return Preprocessing(settings["mean"], settings["std"], 1.0, interpolation, squash=mode == "squash")
