"""transformers' ViT, DINOv2 and CLIP, as saved on disk and as named in memory. The first two also go out."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import InputError
from ...preprocessing import Preprocessing
from ..contents import Description, Export, LazyTensor, Source, Weights
from .renaming import rename, renamed

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "swish": "silu"}
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}
# The fields of Architecture that an export can state.
_SUPPORTED = (
    "img_size",
    "patch_size",
    "in_chans",
    "num_classes",
    "embed_dim",
    "depth",
    "num_heads",
    "mlp_ratio",
    "act_layer",
    "init_values",
    "qkv_bias",
    "norm_eps",
    "tubelet_size",
)


def in_blocks(prefix: str, table: dict[str, str]) -> dict[str, str]:
    return {f"{prefix}.#.{old}": f"blocks.#.{new}" for old, new in table.items()}


_OUTSIDE_BLOCKS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "layernorm": "norm",
    "classifier": "head",
}
_ATTENTION = {
    "attention.attention.query": "attn.q",
    "attention.attention.key": "attn.k",
    "attention.attention.value": "attn.v",
    "attention.output.dense": "attn.proj",
}
_MLP = {"mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}
_VIT_BLOCK = {
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
}
_DINOV2_BLOCK = {"layer_scale1.lambda1": "ls1.gamma", "layer_scale2.lambda1": "ls2.gamma", **_MLP}
_DINOV2_BLOCK |= {"norm1": "norm1", "norm2": "norm2"}
VIT_ON_DISK = _OUTSIDE_BLOCKS | in_blocks("encoder.layer", _ATTENTION | _VIT_BLOCK)
DINOV2_ON_DISK = _OUTSIDE_BLOCKS | in_blocks("encoder.layer", _ATTENTION | _DINOV2_BLOCK)

ANY_BLOCK = _ATTENTION | _VIT_BLOCK | _DINOV2_BLOCK | {"attention.o_proj": "attn.proj"}
ANY_BLOCK |= {f"attention.{part}_proj": f"attn.{part}" for part in "qkv"}
_ANY_SPELLING = _OUTSIDE_BLOCKS | in_blocks("encoder.layer", ANY_BLOCK) | in_blocks("layers", ANY_BLOCK)

_CLIP_BLOCK = {f"self_attn.{part}_proj": f"attn.{part}" for part in "qkv"} | _MLP
_CLIP_BLOCK |= {"self_attn.out_proj": "attn.proj", "layer_norm1": "norm1", "layer_norm2": "norm2"}
_CLIP = in_blocks("encoder.layers", _CLIP_BLOCK) | {
    "embeddings.class_embedding": "cls_token",
    "embeddings.position_embedding.weight": "pos_embed",
    "embeddings.patch_embedding": "patch_embed.proj",
    "pre_layrnorm": "norm_pre",  # transformers' spelling
    "post_layernorm": "norm",
    "visual_projection": "projection",
}


def from_vit(source: Source) -> Weights | None:
    tensors = _without("vit.", source)
    if "embeddings.cls_token" not in tensors:
        return None
    tensors, unused = renamed(tensors, _ANY_SPELLING, unused=r"^pooler\.|mask_token$")
    weights = Weights("Hugging Face ViT", tensors, _facts(source.config, 1e-12), unused=unused)
    weights.antialias_positions = False
    return _with_settings(weights, source, Preprocessing((0.5,) * 3, (0.5,) * 3, 1.0, "bilinear", True, "transformers"))


def from_dinov2(source: Source) -> Weights | None:
    tensors = _without("dinov2.", source)
    if "embeddings.cls_token" not in tensors or not any("layer_scale1" in name for name in tensors):
        return None
    tensors, unused = renamed(tensors, _ANY_SPELLING, unused=r"mask_token$")
    weights = Weights("Hugging Face DINOv2", tensors, _facts(source.config, 1e-6), unused=unused)
    weights.antialias_positions = False
    if head := tensors.get("head.weight"):
        # Its classifier reads the class token and the mean of the patches, side by side.
        width = head.shape[1] // 2
        if head.load()[:, width:].any():
            weights.unused += [name for name in ("head.weight", "head.bias") if tensors.pop(name, None)]
            weights.notes.append("the classifier also reads the mean of the patches, as no vit2d head does: left out")
        else:
            tensors["head.weight"] = head.then(lambda weight: weight[:, :width], (head.shape[0], width))
    return _with_settings(weights, source, Preprocessing(style="transformers"))


def from_clip(source: Source) -> Weights | None:
    tensors = _without("vision_model.", source)
    if "embeddings.class_embedding" not in tensors:
        return None
    tensors, unused = renamed(tensors, _CLIP, unused=r"^(text_model|text_projection|logit_scale)|position_ids$")
    tensors["cls_token"] = _with_leading_ones(tensors["cls_token"])
    tensors["pos_embed"] = _with_leading_ones(tensors["pos_embed"])
    config = {"hidden_act": "quick_gelu", **source.config.get("vision_config", source.config)}
    weights = Weights("Hugging Face CLIP", tensors, _facts(config, 1e-5), unused=unused, antialias_positions=False)
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    return _with_settings(weights, source, Preprocessing(mean, std, 1.0, style="transformers"))


def _with_leading_ones(tensor: LazyTensor) -> LazyTensor:
    shape = (1, 1, *tensor.shape)[-3:]
    return tensor.then(lambda values: values.reshape(shape), shape)


def _without(prefix: str, source: Source) -> dict[str, LazyTensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in source.tensors.items()}


def _facts(config: dict[str, Any], usual_eps: float) -> dict[str, Any]:
    activation = config.get("hidden_act", "gelu")
    facts = {"act_layer": ACTIVATIONS.get(activation, activation), "norm_eps": config.get("layer_norm_eps", usual_eps)}
    if "num_attention_heads" in config:
        facts["num_heads"] = config["num_attention_heads"]
    if isinstance(config.get("image_size"), list):
        facts["img_size"] = tuple(config["image_size"])
    return facts


def _with_settings(weights: Weights, source: Source, usual: Preprocessing) -> Weights:
    """Adds class names, task and preprocessing. What the processor's file leaves out is as `usual` has it."""
    labels = source.config.get("id2label")
    if labels and "head.weight" in weights.tensors:
        weights.class_names = [labels[index] for index in sorted(labels, key=int)]
    for name, problem in _PROBLEM_TYPES.items():
        if source.config.get("problem_type") == problem and "head.weight" in weights.tensors:
            weights.task = source.config.get("vit2d_task") or {"name": name, "state": {}, "own_units": True}
    processor = source.processor
    size = processor.get("size")
    crops = processor.get("do_center_crop", "crop_size" in processor) and processor.get("crop_size")
    crop_pct, squash = usual.crop_pct, usual.squash
    if size:
        squash = "height" in size if isinstance(size, dict) else squash
        height, width = _sides(crops or size)
        crop_pct = min(height / _sides(size)[0], 1.0)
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
    weights.preprocessing = Preprocessing(mean, std, crop_pct, interpolation, squash, "transformers")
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


def to_transformers(description: Description) -> Export:
    spec, preprocessing = description.architecture, description.preprocessing
    assert preprocessing is not None
    lacking = spec.unsupported(_SUPPORTED)
    if spec.init_values and spec.mlp_ratio % 1:
        lacking.append("LayerScale together with a fractional mlp_ratio")
    if lacking:
        raise InputError(f"transformers' ViT and DINOv2 have no {lacking[0]}")
    names = description.class_names or [f"LABEL_{index}" for index in range(spec.num_classes)]
    family = "Dinov2" if spec.init_values else "ViT"
    config = {
        "architectures": [family + ("ForImageClassification" if spec.num_classes else "Model")],
        "model_type": family.lower(),
        "image_size": spec.img_size,
        "patch_size": spec.patch_size,
        "num_channels": spec.in_chans,
        "hidden_size": spec.embed_dim,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.num_heads,
        "hidden_act": {"gelu_tanh": "gelu_pytorch_tanh"}.get(spec.act_layer, spec.act_layer),
        "layer_norm_eps": spec.norm_eps,
        "qkv_bias": spec.qkv_bias,
        **({"mlp_ratio": int(spec.mlp_ratio)} if spec.init_values else {"intermediate_size": spec.hidden_dim}),
        **({"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}} if names else {}),
    }
    if description.task is not None and description.task["name"] in _PROBLEM_TYPES:
        config["problem_type"] = _PROBLEM_TYPES[description.task["name"]]
        config["vit2d_task"] = description.task
    height, width = preprocessing.resized_shape(spec.image_shape)
    squashes = preprocessing.squash or height != width
    processor = {
        "image_processor_type": "BitImageProcessor",  # the plainest one that resizes and then crops
        "do_convert_rgb": spec.in_chans == 3,
        "size": {"height": height, "width": width} if squashes else {"shortest_edge": height},
        "resample": {name: code for code, name in RESAMPLING.items()}[preprocessing.interpolation],
        "do_center_crop": True,
        "crop_size": dict(zip(("height", "width"), spec.image_shape, strict=True)),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    files = {"config.json": config, "preprocessor_config.json": processor}
    return Export(files, renamed=partial(_transformers_state, description=description))


def _transformers_state(state: dict[str, Tensor], description: Description) -> dict[str, Tensor]:
    spec, state = description.architecture, dict(state)
    for name in [name for name in state if ".attn.qkv." in name]:
        for part, tensor in zip("qkv", state.pop(name).chunk(3), strict=True):
            state[name.replace(".qkv.", f".{part}.")] = tensor.clone()
    table, prefix = VIT_ON_DISK, "vit."
    if spec.init_values:
        table, prefix = DINOV2_ON_DISK, "dinov2."
        state["embeddings.mask_token"] = torch.zeros_like(state["cls_token"][0])
        if spec.num_classes:
            # DINOv2's classifier also reads the mean of the patches, which gets zero weights.
            state["head.weight"] = F.pad(state["head.weight"], (0, spec.embed_dim))
    backwards = [(ours, theirs) for theirs, ours in table.items()]
    return {
        (prefix if spec.num_classes and not name.startswith("head.") else "") + rename(name, backwards): tensor
        for name, tensor in state.items()
    }
