"""Chooses the arguments of the model for some weights. What they do not record is settled, or refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..architecture import Architecture
from ..errors import InputError
from .contents import Weights
from .positions import find_position_grid

# From timm's, open_clip's and torchvision's pretrained models.
_HEADS_BY_WIDTH = {
    **{width: width // 64 for width in (192, 256, 320, 384, 512, 640, 768, 832, 896, 1024, 1536)},
    **dict.fromkeys((1152, 1280, 1408, 1664, 1792), 16),
    **dict.fromkeys((2432, 4096), 32),
}
# The mean and std of published models, by family.
_NORMALISATIONS = {
    "DeiT, DINO and MAE": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "Google's ViT and SigLIP": ([0.5], [0.5]),
    "most of CLIP": ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
}
# These leave no key, and published models differ in them. The user is told when one is left at its default.
_REPORTED_DEFAULTS = ("act_layer", "norm_eps", "rope_type")


def resolve_arguments(
    weights: Weights, overrides: Mapping[str, Any], strict: bool = True
) -> tuple[Weights, dict[str, Any]]:
    """Returns the weights to load, and the arguments of the model that they were made for with `overrides` on top.

    The returned weights are a copy, with notes on what was assumed, and with the grid of their positions if only an
    overridden `img_size` tells it.
    """
    weights = replace(
        weights, tensors=dict(weights.tensors), known_fields=dict(weights.known_fields), notes=list(weights.notes)
    )
    if weights.position_grid is None and "img_size" in overrides:
        find_position_grid(weights, overrides["img_size"])
    arguments = {**weights.assumed, **weights.known_fields, **overrides}
    if strict:
        require_supported(weights)
    require_settled(weights, overrides)
    for needed in ("embed_dim", "img_size"):
        if needed not in arguments:
            raise InputError(f"{weights.origin} does not show its {needed}: set model.{needed}")
    if "num_heads" not in arguments:
        heads = _unambiguous_heads(weights)
        arguments["num_heads"] = heads
        weights.notes.append(f"it does not record its number of heads: published models with its keys have {heads}")
    assumed = [
        f"{name}={arguments.get(name, getattr(Architecture, name))}"
        for name in dict.fromkeys([*weights.assumed, *_REPORTED_DEFAULTS])
        if name not in weights.known_fields and name not in overrides
    ]
    if assumed:
        weights.notes.append(f"not recorded, and assumed unless the model section sets them: {', '.join(assumed)}")
    return weights, arguments


def require_vit(weights: Weights) -> None:
    """Refuses the weights of a model that has no backbone."""
    if weights.backbone_prefix is None:
        raise InputError(
            f"{weights.origin} is of a Task's own model, with no ViT in it. `load_weights` can fill that model."
        )


def require_supported(weights: Weights) -> None:
    """Refuses weights whose keys show a feature that vit2d's models lack."""
    if weights.unsupported:
        raise InputError(f"{weights.origin} has {' and '.join(weights.unsupported)}, which vit2d's models do not")


def require_settled(weights: Weights, given: Mapping[str, Any]) -> None:
    """Refuses weights that leave a field in doubt, unless the user has `given` it."""
    for name, advice in weights.unsettled.items():
        is_given = name in given or (name == "rope_type" and "pos_embed" in given)
        if not is_given:
            raise InputError(f"{weights.origin} does not record its {name}: {advice}.")


def require_preprocessing(weights: Weights) -> None:
    """Refuses weights that do not tell how their pixels were normalised."""
    if weights.preprocessing is None:
        choices = [
            f"  {family}: --set 'data.mean={mean}' --set 'data.std={std}'"
            for family, (mean, std) in _NORMALISATIONS.items()
        ]
        reason = f"{weights.origin} does not record how to normalise pixels, and published models differ. Set one:"
        raise InputError("\n".join([reason, *choices]))


def _unambiguous_heads(weights: Weights) -> int:
    """Returns the number of heads, if all published models with these keys agree on it."""
    choices = _published_heads(weights.known_fields) if "embed_dim" in weights.known_fields else []
    if len(choices) == 1:
        return choices[0]
    problem = f"{weights.origin} does not record its number of heads"
    if not choices:
        raise InputError(f"{problem}: set model.num_heads")
    settings = " or ".join(f"model.num_heads={heads}" for heads in choices)
    raise InputError(f"{problem}, and published models with its keys differ: set {settings}")


def _published_heads(known: Mapping[str, Any]) -> list[int]:
    """Returns the numbers of heads that published ViTs with these Architecture fields have."""
    width = known["embed_dim"]
    if known["embed_norm_layer"] == "rmsnorm" and width % 128 == 0:  # AIMv2
        return [width // 128]
    has_layer_scale = known["init_values"] is not None
    if width == 384 and not has_layer_scale and not known["pre_norm"]:  # MoCo v3 has 12
        return [6, 12]
    if width == 768 and known["depth"] == 8:  # timm's first vit_small has 8
        return [8, 12]
    if width == 1280 and known["pos_embed"] == "none":  # DINOv3 has 20
        return [16, 20]
    if width == 1536 and (not has_layer_scale or known["pre_norm"]):  # SigLIP 2 and the Perception Encoder have 16
        return [16, 24]
    return [_HEADS_BY_WIDTH[width]] if width in _HEADS_BY_WIDTH else []
