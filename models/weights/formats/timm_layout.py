"""timm's files, in and out."""

import inspect
from typing import Any

import timm
import torch
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer

from ...errors import InputError
from ...preprocessing import Preprocessing
from ..contents import Description, Export, Source, Weights
from .renaming import renamed

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "ReLU": "relu", "SiLU": "silu"}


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


def to_timm(description: Description) -> Export:
    spec, preprocessing = description.architecture, description.preprocessing
    assert preprocessing is not None
    config = {
        # Any plain ViT's name serves: model_args replaces all of its sizes.
        "architecture": "vit_base_patch16_224",
        "num_classes": spec.num_classes,
        "num_features": spec.embed_dim,
        "model_args": spec.timm_arguments(),
        "pretrained_cfg": {
            "input_size": list(spec.sample_shape),
            "fixed_input_size": True,
            "interpolation": preprocessing.interpolation,
            "crop_pct": preprocessing.crop_pct,
            "crop_mode": "squash" if preprocessing.squash else "center",
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "num_classes": spec.num_classes,
            "classifier": "head",
        },
    }
    if description.class_names:
        config["label_names"] = description.class_names
    notes = []
    if spec.norm_eps != 1e-6:
        notes.append(
            f"timm's config cannot state the norms' eps of {spec.norm_eps:g}. With its 1e-6, logits move a little."
        )
    return Export({"config.json": config}, notes)


def _facts_from_timm(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """What the tensors cannot tell. The name alone records it, so timm builds the model, without memory."""
    if not timm.is_model(name):
        return {}
    # Only the model's own arguments: others, such as checkpoint_path, would let a file direct create_model.
    known = inspect.signature(VisionTransformer.__init__).parameters.keys() - {"device", "dtype"}
    if unknown := sorted(arguments.keys() - known):
        raise InputError(f"timm's {name} is built with '{unknown[0]}' here, which vit2d does not know")
    with torch.device("meta"):
        model = timm.create_model(name, **{key: value for key, value in arguments.items() if key != "depth"})
    if type(model) is not VisionTransformer or model.global_pool not in ("token", "avg"):
        raise InputError(f"timm's {name} is not a plain ViT with class-token or average pooling")
    if feature := _feature_without_keys(model):
        raise InputError(f"timm's {name} has {feature}, which vit2d's ViT does not")
    block, (height, width) = model.blocks[0], model.patch_embed.img_size
    activation = type(block.mlp.act).__name__
    return {
        "img_size": height if height == width else (height, width),
        "num_heads": block.attn.num_heads,
        "norm_eps": block.norm1.eps,
        "act_layer": _ACTIVATIONS.get(activation, activation),
        "global_pool": model.global_pool,
    }


def _feature_without_keys(model: VisionTransformer) -> str | None:
    """What changes the function and need not show in a state dict, so that the weights would load as another model."""
    block = model.blocks[0]
    if type(block) is not Block:
        return f"blocks of the kind {type(block).__name__}"
    for part, kind in ((model.patch_embed, PatchEmbed), (block.attn, Attention), (block.mlp, Mlp)):
        if type(part) is not kind:
            return f"{type(part).__name__} in place of {kind.__name__}"
    if not isinstance(block.norm1, torch.nn.LayerNorm):
        return f"{type(block.norm1).__name__} in place of LayerNorm"
    if model.global_pool == "avg" and model.pool_include_prefix:
        return "pool_include_prefix"
    is_padded = any(
        side % step for side, step in zip(model.patch_embed.img_size, model.patch_embed.patch_size, strict=True)
    )
    return "dynamic_img_pad" if model.patch_embed.dynamic_img_pad and is_padded else None
