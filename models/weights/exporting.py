"""Writing weights as ordinary files that timm, transformers or vit2d load."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from ..errors import InputError
from ..layers.linear import SplitLinear
from ..layers.quantized import Scheme
from ..parallel.grid import Grid
from ..parallel.layout import pack_nibbles
from ..preprocessing import Preprocessing
from ..vit import VisionTransformer2D
from .adaptation import fit
from .contents import Description, Weights
from .formats import huggingface
from .formats.renaming import rename
from .loading import check_fit, timm_slots
from .opening import arguments_for

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Files = dict[str, dict[str, Any]]


def save_weights(path: Path, state: dict[str, Tensor], description: Description) -> None:
    """One safetensors file, complete or absent. Its header describes the model."""
    partial = path.with_name(f"{path.name}.partial")
    header = {"format": "pt", "vit2d": json.dumps(description.to_json())}
    _write_safetensors(partial, state, header)
    partial.replace(path)


def export(
    weights: Weights, folder: Path, target: str, dtype: str, scheme: str | None, overrides: dict[str, Any]
) -> list[str]:
    """Writes a new folder for `target`: timm, transformers or vit2d. Returns what the user should know."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists: export to a new or empty folder")
    if scheme and target != "vit2d":
        raise InputError(f"{target} cannot read quantized weights: leave out --format")
    quantization = str(Scheme.parse(scheme)) if scheme else None
    arguments: dict[str, Any] = arguments_for(weights, overrides) | {"quantization": quantization}
    outline = VisionTransformer2D(grid=Grid(device="meta"), **arguments)
    spec = outline.architecture
    notes = list(weights.notes)
    if weights.preprocessing is None:
        notes.append("the weights record no preprocessing, so the export states ImageNet's")
    preprocessing = (weights.preprocessing or Preprocessing()).for_channels(spec.in_chans)
    description = Description(spec, preprocessing, weights.class_names)
    files = {"timm": _timm_files, "transformers": _transformers_files, "vit2d": lambda _: {}}[target](description)
    if target == "timm" and spec.norm_eps != 1e-6:
        notes.append(
            f"timm's config cannot state the norms' eps of {spec.norm_eps:g}. With its 1e-6, logits move a little."
        )

    tensors = fit(weights, spec).tensors
    check_fit(weights.origin, timm_slots(outline), tensors)
    state: dict[str, Tensor] = {}
    for slot in timm_slots(outline):
        tensor = tensors[slot.name].load()
        if isinstance(slot.owner, SplitLinear) and slot.owner.scheme and slot.attribute == "weight":
            state |= _quantized(slot.name.removesuffix("weight"), tensor, slot.owner.scheme)
        else:
            state[slot.name] = tensor.to(DTYPES[dtype])
            if not state[slot.name].isfinite().all():
                raise InputError(f"{slot.name} has values that are not finite in {dtype}")

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export") as scratch:
        staged = Path(scratch, "export")
        staged.mkdir()
        if target == "transformers":
            _write_safetensors(staged / "model.safetensors", _transformers_state(state, description), {"format": "pt"})
        else:
            save_weights(staged / "model.safetensors", state, description)
        for name, content in files.items():
            (staged / name).write_text(json.dumps(content, indent=2) + "\n")
        if folder.exists():
            for path in staged.iterdir():
                shutil.move(path, folder)
        else:
            staged.rename(folder)
    return notes


def _write_safetensors(path: Path, state: dict[str, Tensor], header: dict[str, str]) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, path, header)
    path.chmod(usual_mode)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _quantized(layer: str, weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    parts = scheme.encode(weight)
    if scheme.kind == "int4":
        parts["weight"] = pack_nibbles(parts["weight"])
    elif scheme.kind == "fp8":
        parts["weight"] = parts["weight"].view(torch.float8_e4m3fn)
    return {layer + name: part for name, part in parts.items()}


def _timm_files(description: Description) -> Files:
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
    return {"config.json": config | ({"label_names": description.class_names} if description.class_names else {})}


def _transformers_files(description: Description) -> Files:
    spec, preprocessing = description.architecture, description.preprocessing
    assert preprocessing is not None
    lacks = {
        "average pooling": spec.global_pool != "token",
        "norm before the blocks": spec.pre_norm,
        "tubelet embedding": spec.num_frames,
        "LayerScale together with a fractional mlp_ratio": spec.init_values and spec.mlp_ratio % 1,
    }
    for feature in [feature for feature, used in lacks.items() if used]:
        raise InputError(f"transformers' ViT and DINOv2 have no {feature}")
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
    height, width = preprocessing.resized_shape(spec.image_shape)
    squashes = preprocessing.squash or height != width
    processor = {
        "image_processor_type": "BitImageProcessor",  # the plainest one that resizes and then crops
        "do_convert_rgb": spec.in_chans == 3,
        "size": {"height": height, "width": width} if squashes else {"shortest_edge": height},
        "resample": {name: code for code, name in huggingface.RESAMPLING.items()}[preprocessing.interpolation],
        "do_center_crop": True,
        "crop_size": dict(zip(("height", "width"), spec.image_shape, strict=True)),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
    return {"config.json": config, "preprocessor_config.json": processor}


def _transformers_state(state: dict[str, Tensor], description: Description) -> dict[str, Tensor]:
    spec, state = description.architecture, dict(state)
    for name in [name for name in state if ".attn.qkv." in name]:
        for part, tensor in zip("qkv", state.pop(name).chunk(3), strict=True):
            state[name.replace(".qkv.", f".{part}.")] = tensor.clone()
    table, prefix = huggingface.VIT_ON_DISK, "vit."
    if spec.init_values:
        table, prefix = huggingface.DINOV2_ON_DISK, "dinov2."
        state["embeddings.mask_token"] = torch.zeros_like(state["cls_token"][0])
        if spec.num_classes:
            # DINOv2's classifier also reads the mean of the patches, which gets zero weights.
            state["head.weight"] = F.pad(state["head.weight"], (0, spec.embed_dim))
    backwards = [(ours, theirs) for theirs, ours in table.items()]
    return {
        (prefix if spec.num_classes and not name.startswith("head.") else "") + rename(name, backwards): tensor
        for name, tensor in state.items()
    }
