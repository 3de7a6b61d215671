"""Reads transformers' config.json and image processor file."""

from collections.abc import Sequence
from typing import Any

from ....errors import InputError
from ....preprocessing import Preprocessing
from ...contents import Source, Weights

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}
GENERIC_PROCESSOR = "BitImageProcessor"  # it resizes and then crops


def fields_from_config(config: dict[str, Any], default_eps: float) -> dict[str, Any]:
    """Returns the Architecture fields that every family's config.json states in the same way."""
    activation = config.get("hidden_act", "gelu")
    known = {
        "act_layer": ACTIVATIONS.get(activation, activation),
        "norm_eps": config.get("layer_norm_eps", default_eps),
        "rope_type": "none",
    }
    if "num_attention_heads" in config:
        known["num_heads"] = config["num_attention_heads"]
    if isinstance(config.get("image_size"), list):
        known["img_size"] = tuple(config["image_size"])
    return known


def with_settings(weights: Weights, source: Source, usual: Preprocessing, family_shares_mean: bool = True) -> Weights:
    """Adds class names, task and preprocessing. `usual` supplies what the processor's file leaves out.

    Without that file, the usual mean and std are taken only if all of the family's published models share them.
    """
    if not source.config:
        defaults = [name for name in ("act_layer", "norm_eps", "rope_temperature") if name in weights.known_fields]
        listing = ", ".join(f"{name}={weights.known_fields[name]}" for name in defaults)
        weights.notes.append(f"they have no config.json, so transformers' defaults are assumed: {listing}")
    if any(name.startswith("head.") for name in weights.tensors):
        _add_labels_and_task(weights, source.config)
    if not source.processor and not family_shares_mean:
        weights.family_preprocessing = usual
        return weights
    if not source.processor:
        weights.notes.append("there is no image processor's file, so the preprocessing is that of the whole family")
    _add_preprocessing(weights, source.processor, usual)
    return weights


def _add_labels_and_task(weights: Weights, config: dict[str, Any]) -> None:
    labels = config.get("id2label")
    if labels:
        weights.class_names = [labels[index] for index in sorted(labels, key=int)]
    for name, problem_type in PROBLEM_TYPES.items():
        if config.get("problem_type") == problem_type:
            weights.task = config.get("vit2d_task") or {"name": name, "state": {}, "own_units": True}


def _add_preprocessing(weights: Weights, processor: dict[str, Any], usual: Preprocessing) -> None:
    """Sets the preprocessing, and the image size if the processor states one."""
    crop_pct = usual.crop_pct
    squash = usual.squash
    size = processor.get("size")
    if size:
        if isinstance(size, dict):
            squash = "height" in size
        crop_size = processor.get("do_center_crop", "crop_size" in processor) and processor.get("crop_size")
        height, width = _sides(crop_size or size)
        crop_pct = height / _sides(size)[0]
        weights.known_fields["img_size"] = height if height == width else (height, width)

    normalises = processor.get("do_normalize", True)
    mean = processor.get("image_mean", usual.mean) if normalises else 0.0
    std = processor.get("image_std", usual.std) if normalises else 1.0
    # vit2d scales pixels to [0, 1], so any other factor moves into the mean and std.
    factor = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    interpolation = RESAMPLING.get(processor.get("resample", -1), usual.interpolation)
    style = "transformers" if processor.get("image_processor_type") == GENERIC_PROCESSOR else usual.style
    weights.preprocessing = Preprocessing(
        _divided(mean, factor), _divided(std, factor), crop_pct, interpolation, squash, style
    )


def _divided(values: float | Sequence[float], factor: float) -> tuple[float, ...]:
    per_channel = values if isinstance(values, Sequence) else [values]
    return tuple(value / factor for value in per_channel)


def _sides(size: int | list[int] | dict[str, int]) -> tuple[int, int]:
    """Returns (height, width) for any of the ways in which a processor states a size."""
    if isinstance(size, int):
        return size, size
    if isinstance(size, list):
        return size[0], size[1]
    if "height" in size:
        return size["height"], size["width"]
    if "shortest_edge" in size:
        return size["shortest_edge"], size["shortest_edge"]
    raise InputError(f"the image processor's size {size} has neither a height nor a shortest_edge")
