"""Writes the folder from which transformers builds a model and its image processor."""

from dataclasses import replace
from typing import Any

from ....architecture import Architecture
from ....checkpoint import Description
from ....errors import InputError
from ....preprocessing import Preprocessing
from ...contents import Export
from ..keys import split_layer
from .dinov2 import DINOV2
from .dinov3 import DINOV3
from .family import CONFIG_KEYS, Family, State
from .settings import GENERIC_PROCESSOR, PROBLEM_TYPES, RESAMPLING
from .siglip import SIGLIP
from .vit import VIT

_FAMILIES = (VIT, DINOV2, DINOV3, SIGLIP)


def to_transformers(description: Description) -> Export:
    spec = description.architecture
    preprocessing = description.preprocessing
    notes = []
    pools_after_norm = spec.global_pool not in ("token", "map") and not spec.normalises_after_pooling
    if spec.class_token and not spec.num_classes and pools_after_norm:
        notes.append(f"transformers gives the same tokens, and pools by the class token instead of {spec.global_pool}")
        spec = replace(spec, global_pool="token")
    family = _family_for(spec)
    if family is VIT and not spec.num_classes:
        notes.append("it has no pooler, and transformers would make a random one: pass add_pooling_layer=False")
    if spec.mask_token and family not in (DINOV2, DINOV3):
        raise InputError(f"transformers' {family.title} has no mask token: set model.mask_token=false to leave it out")
    config = family.config(spec, _shared_config(spec))
    if spec.num_classes:
        names = description.class_names or [f"LABEL_{index}" for index in range(spec.num_classes)]
        config |= {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
    if description.task is not None and description.task["name"] in PROBLEM_TYPES:
        config |= {"problem_type": PROBLEM_TYPES[description.task["name"]], "vit2d_task": description.task}

    def convert_state(state: State) -> State:
        state = dict(state)
        split_layer(state, "qkv", "qkv")
        return family.state(spec, state)

    files = {"config.json": config}
    if preprocessing is not None:
        files["preprocessor_config.json"] = _processor(spec, preprocessing)
    return Export(files, notes, convert_state, has_description=False)


def _family_for(spec: Architecture) -> Family:
    """Returns the family that can express the model, or refuses it with what the closest one lacks."""
    family = min(_FAMILIES, key=lambda family: len(family.unsupported_fields(spec)))
    unsupported = family.unsupported_fields(spec)
    if unsupported == ["num_classes"]:
        raise InputError(
            f"transformers has no classifier on such a {family.title}. Export to timm, or leave the head out with "
            "--set model.num_classes=0."
        )
    if unsupported:
        values = " or ".join(f"{name}={getattr(spec, name)}" for name in unsupported)
        raise InputError(f"transformers has no such model: its nearest, {family.title}, cannot have {values}")
    return family


def _shared_config(spec: Architecture) -> dict[str, Any]:
    config = {key: getattr(spec, name) for name, key in CONFIG_KEYS.items()}
    if spec.act_layer == "gelu_tanh":
        config["hidden_act"] = "gelu_pytorch_tanh"
    return config


def _processor(spec: Architecture, preprocessing: Preprocessing) -> dict[str, Any]:
    height, width = preprocessing.resized_shape(spec.image_shape)
    if preprocessing.border or (height != width and not preprocessing.squash):
        manner = "pads images to a border" if preprocessing.border else "crops images to a shape that is not square"
        raise InputError(f"this model {manner}, and transformers' image processors cannot. Export it to timm.")
    return {
        "image_processor_type": GENERIC_PROCESSOR,
        "do_convert_rgb": spec.in_chans == 3,
        "size": {"height": height, "width": width} if preprocessing.squash else {"shortest_edge": height},
        "resample": {name: code for code, name in RESAMPLING.items()}[preprocessing.interpolation],
        "do_center_crop": True,
        "crop_size": dict(zip(("height", "width"), spec.image_shape, strict=True)),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
