"""What config.json and the image processor's file say."""

from typing import Any

from ....errors import InputError
from ....preprocessing import Preprocessing
from ...contents import Source, Weights

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}
PLAINEST_PROCESSOR = "BitImageProcessor"  # it resizes and then crops


def facts_of(config: dict[str, Any], usual_eps: float) -> dict[str, Any]:
    activation = config.get("hidden_act", "gelu")
    facts = {"act_layer": ACTIVATIONS.get(activation, activation), "norm_eps": config.get("layer_norm_eps", usual_eps)}
    facts["rope_type"] = "none"
    if "num_attention_heads" in config:
        facts["num_heads"] = config["num_attention_heads"]
    if isinstance(config.get("image_size"), list):
        facts["img_size"] = tuple(config["image_size"])
    return facts


def with_settings(weights: Weights, source: Source, usual: Preprocessing, is_universal: bool = True) -> Weights:
    """Adds class names, task and preprocessing. What the processor's file leaves out is as `usual` has it.

    Without that file, its mean and deviation stand only if it `is_universal` among the family's published models.
    """
    if not source.config:
        usual_values = [name for name in ("act_layer", "norm_eps", "rope_temperature") if name in weights.facts]
        listing = ", ".join(f"{name}={weights.facts[name]}" for name in usual_values)
        weights.notes.append(f"they have no config.json, so transformers' defaults are assumed: {listing}")
    labels = source.config.get("id2label")
    has_head = any(name.startswith("head.") for name in weights.tensors)
    if labels and has_head:
        weights.class_names = [labels[index] for index in sorted(labels, key=int)]
    for name, problem in PROBLEM_TYPES.items():
        if source.config.get("problem_type") == problem and has_head:
            weights.task = source.config.get("vit2d_task") or {"name": name, "state": {}, "own_units": True}
    processor = source.processor
    if not processor and not is_universal:
        weights.usual_resizing = usual
        return weights
    if not processor:
        weights.notes.append("there is no image processor's file, so the preprocessing is that of the whole family")
    size = processor.get("size")
    crops = processor.get("do_center_crop", "crop_size" in processor) and processor.get("crop_size")
    crop_pct, squash = usual.crop_pct, usual.squash
    if size:
        squash = "height" in size if isinstance(size, dict) else squash
        height, width = _sides(crops or size)
        crop_pct = height / _sides(size)[0]
        weights.facts["img_size"] = height if height == width else (height, width)
    mean, std = processor.get("image_mean", usual.mean), processor.get("image_std", usual.std)
    if not processor.get("do_normalize", True):
        mean, std = (0.0,), (1.0,)
    # Pixels are scaled to [0, 1] here, so any other factor moves into the mean and deviation.
    factor = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    mean, std = (
        tuple(value / factor for value in (part if isinstance(part, list | tuple) else [part])) for part in (mean, std)
    )
    interpolation = RESAMPLING.get(processor.get("resample", -1), usual.interpolation)
    style = "transformers" if processor.get("image_processor_type") == PLAINEST_PROCESSOR else usual.style
    weights.preprocessing = Preprocessing(mean, std, crop_pct, interpolation, squash, style)
    return weights


def _sides(size: int | list[int] | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if isinstance(size, list):
        return size[0], size[1]
    if "height" in size:
        return size["height"], size["width"]
    if "shortest_edge" in size:
        return size["shortest_edge"], size["shortest_edge"]
    raise InputError(f"the image processor's size {size} has neither a height nor a shortest_edge")
