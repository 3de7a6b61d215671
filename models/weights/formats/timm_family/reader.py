"""Reads state dicts with timm's names, and timm's config.json."""

import re
from typing import Any

import timm
from timm.layers import Mlp

from ....errors import InputError
from ....preprocessing import Preprocessing
from ...contents import Source, Weights
from ...detection import is_gated
from .introspection import fields_without_keys, timm_meta_model
from .names import from_timm_names

# Layers for pretraining, and tables that follow from the architecture.
_UNUSED = re.compile(
    r"^(mask_token$|decoder_|lm_head\.|local_cls_norm\.|projectors\.|rope_embed\.)|\.bias_mask$|rope\.freqs_(cos|sin)$"
)
_DINOV2_HEAD_WIDTH = 64
DINOV3_FIELDS = {
    "rope_type": "dinov3",
    "rope_temperature": 100.0,
    "rope_rotate_half": True,
    "rope_grid_indexing": "ij",
    "rope_grid_offset": 0.0,
    "norm_eps": 1e-5,
    "global_pool": "token",
}


def from_timm(source: Source) -> Weights | None:
    if not any(name.startswith(("blocks.0.attn.qkv.", "patch_embed.")) for name in source.tensors):
        return None
    # DINOv2's and DINOv3's mask token is [1, width]. MAE's and BEiT's, of three dimensions, go with a decoder.
    has_dino_mask_token = "mask_token" in source.tensors and len(source.tensors["mask_token"].shape) == 2
    unused = [name for name in source.tensors if _UNUSED.search(name)]
    if has_dino_mask_token:
        unused.remove("mask_token")
    tensors, known = from_timm_names({name: tensor for name, tensor in source.tensors.items() if name not in unused})
    weights = Weights("timm", tensors, known, unused=unused)
    config = source.config
    if "rope_embed.periods" in source.tensors:
        _convert_dinov3(weights, head_dim=4 * source.tensors["rope_embed.periods"].shape[0])
    elif "architecture" in config:
        settings = config.get("pretrained_cfg", config)
        if timm.is_model(config["architecture"]):
            _add_fields_from_name(weights, config, settings)
        weights.preprocessing = _preprocessing(settings)
        names = config.get("label_names") or settings.get("label_names") or settings.get("labels")
        weights.class_names = _class_names(names, source.origin) if names else None
    elif has_dino_mask_token and "pos_embed" in tensors:
        _add_dinov2_defaults(weights)
    return weights


def _add_dinov2_defaults(weights: Weights) -> None:
    """Adds what DINOv2's own code and published models have, and its files do not record."""
    width = weights.tensors["mask_token"].shape[1]
    weights.format = "DINOv2's own"
    weights.preprocessing = Preprocessing()
    if width % _DINOV2_HEAD_WIDTH == 0:
        weights.assumed["num_heads"] = width // _DINOV2_HEAD_WIDTH
    if "reg_token" not in weights.tensors:
        weights.known_fields["interpolate_offset"] = 0.1


def _convert_dinov3(weights: Weights, head_dim: int) -> None:
    """Converts a file of DINOv3's own trainer. Its qkv has a bias for the keys, which a mask keeps at zero."""
    tensors = weights.tensors
    width = tensors["patch_embed.proj.weight"].shape[0]
    weights.format = "DINOv3"
    weights.known_fields |= DINOV3_FIELDS | {"num_heads": width // head_dim}
    weights.known_fields["act_layer"] = "silu" if "mlp_layer" in weights.known_fields else "gelu"
    for mask in [name for name in weights.unused if name.endswith("qkv.bias_mask")]:
        layer = mask.removesuffix("qkv.bias_mask")
        bias = tensors.pop(f"{layer}qkv.bias")
        tensors |= {f"{layer}q_bias": bias.rows(0, width), f"{layer}v_bias": bias.rows(2 * width, 3 * width)}


def _add_fields_from_name(weights: Weights, config: dict[str, Any], settings: dict[str, Any]) -> None:
    """Adds the fields that the config's timm name implies, except where the keys contradict that name.

    Some publishers name a similar architecture, and give the rest as arguments in their instructions.
    """
    name = config["architecture"]
    arguments = dict(config.get("model_args") or {})
    if "input_size" in settings:
        arguments.setdefault("img_size", tuple(settings["input_size"][1:]))
    shapes = {key: tensor.shape for key, tensor in weights.tensors.items()}
    arguments["num_classes"] = shapes.get("head.weight", (0,))[0]
    model: Any = timm_meta_model(name, arguments)
    known = fields_without_keys(name, model)
    timm_keys = model.state_dict().keys()
    if shapes.get("patch_embed.proj.weight", (model.embed_dim,))[0] != model.embed_dim:
        del known["num_heads"]
    if is_gated(shapes) == isinstance(model.blocks[0].mlp, Mlp):
        del known["act_layer"]
    if any((key in shapes) != (key in timm_keys) for key in ("cls_token", "fc_norm.weight", "attn_pool.latent")):
        del known["global_pool"], known["pool_include_prefix"]
    if "pos_embed" in timm_keys and "pos_embed" not in shapes:
        del known["rope_type"]
    if not model.global_pool:
        weights.notes.append("timm does not pool this model: forward_features gives the tokens that it gives")
    weights.known_fields |= known


def _preprocessing(settings: dict[str, Any]) -> Preprocessing | None:
    if "mean" not in settings:
        return None
    return Preprocessing(
        settings["mean"],
        settings["std"],
        settings.get("crop_pct") or 0.875,
        settings.get("interpolation", "bicubic"),
        squash=settings.get("crop_mode") == "squash",
        border=settings.get("crop_mode") == "border",
    )


def _class_names(names: list[Any] | dict[str, Any], origin: str) -> list[str]:
    """Returns timm's `label_names` as a list. A dict goes from indices to names, and may leave some out."""
    if isinstance(names, list):
        return list(map(str, names))
    if not all(index.isdecimal() and len(index) < 8 for index in names):
        raise InputError(f"the label_names beside {origin} should be a list, or go from indices to names")
    by_index = {int(index): str(name) for index, name in names.items()}
    return [by_index.get(index, str(index)) for index in range(max(by_index) + 1)]
