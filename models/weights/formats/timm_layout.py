"""timm's files, and vit2d's own, which use timm's names."""

import json
from dataclasses import asdict
from typing import Any

import timm
import torch
from timm.models import VisionTransformer

from ...errors import InputError
from ...preprocessing import Preprocessing
from ..contents import Description, Source, Weights
from .renaming import renamed

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "ReLU": "relu", "SiLU": "silu"}


def own_description(source: Source) -> Description | None:
    return Description.from_json(json.loads(source.header["vit2d"])) if "vit2d" in source.header else None


def from_vit2d(source: Source) -> Weights | None:
    description = own_description(source)
    if description is None:
        return None
    facts = {name: value for name, value in asdict(description.architecture).items() if not name.endswith("_rate")}
    grid = description.architecture.patch_grid
    return Weights(
        "vit2d", source.tensors, facts, description.preprocessing, description.class_names, position_grid=grid
    )


def from_timm(source: Source) -> Weights | None:
    if not any(name in source.tensors for name in ("blocks.0.attn.qkv.weight", "patch_embed.proj.weight")):
        return None
    tensors, unused = renamed(source.tensors, {}, unused=r"^mask_token$")
    weights = Weights("timm", tensors, unused=unused)
    config = source.config
    if "architecture" in config:
        weights.facts = _facts_from_timm(config["architecture"], config.get("model_args") or {})
        settings = config.get("pretrained_cfg", config)
        if "mean" in settings:
            weights.preprocessing = Preprocessing(
                settings["mean"],
                settings["std"],
                min(settings.get("crop_pct", 0.875), 1.0),
                settings.get("interpolation", "bicubic"),
                squash=settings.get("crop_mode") == "squash",
            )
        weights.class_names = config.get("label_names")
    return weights


def _facts_from_timm(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """What the tensors cannot tell. The name alone records it, so timm builds the model, without memory."""
    if not timm.is_model(name):
        return {}
    wanted = ("img_size", "patch_size", "embed_dim", "num_heads", "act_layer", "global_pool")
    with torch.device("meta"):
        model = timm.create_model(name, **{key: arguments[key] for key in wanted if key in arguments})
    if type(model) is not VisionTransformer or model.global_pool not in ("token", "avg"):
        raise InputError(f"timm's {name} is not a plain ViT with class-token or average pooling")
    block, (height, width) = model.blocks[0], model.patch_embed.img_size
    activation = type(block.mlp.act).__name__
    return {
        "img_size": height if height == width else (height, width),
        "num_heads": block.attn.num_heads,
        "norm_eps": block.norm1.eps,
        "act_layer": _ACTIVATIONS.get(activation, activation),
        "global_pool": model.global_pool,
    }
