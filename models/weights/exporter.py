"""Writes weights as ordinary files that timm, transformers, PEFT or vit2d load."""

import json
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..architecture import Architecture
from ..atomic import replacing
from ..checkpoint import Description
from ..errors import InputError, some_of
from ..layers import Scheme, SplitLinear
from ..parallel import Grid, pack_nibbles
from ..vit import VisionTransformer2D
from .adapt import adapt
from .arguments import require_preprocessing, require_vit, resolve_arguments
from .bases import require_unchanged_bases
from .contents import Export, Weights
from .formats import WRITERS, base_of_adapters
from .head import has_regression_head, in_original_units
from .load import check_keys, state_dict_slots
from .onnx_export import export_onnx
from .sources import find

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_UNFINISHED = {"running": "is still running or was killed", "stopped": "was stopped", "failed": "failed"}


def save_weights(path: Path, state: dict[str, Tensor], description: Description) -> None:
    """Writes one safetensors file atomically, with the description in its header."""
    _write_safetensors(path, state, {"format": "pt", "vit2d": json.dumps(description.to_json())})


def require_finished(source: Path) -> None:
    """Refuses a run's folder whose status.json says that the run has not reached its end."""
    run = source.parent if source.name == "checkpoints" else source
    try:
        status = json.loads((run / "status.json").read_bytes())["status"]
    except (OSError, ValueError, TypeError, KeyError):
        return  # it is no run, or does not say
    how = _UNFINISHED.get(str(status))
    if how is None:
        return
    last = find(run).path
    if last == run:
        raise InputError(f"the last attempt at {run} {how}, and there is no checkpoint to export")
    raise InputError(
        f"the last attempt at {run} {how}, so the run is not finished. Resume it, or ask for a checkpoint: "
        f"with --best, or by its folder, as {last}"
    )


def default_format(weights: Weights, output: Path, scheme: str | None) -> str:
    """Returns a format that holds the whole model."""
    if output.suffix.lower() == ".onnx":
        return "onnx"
    return "vit2d" if scheme or weights.as_result().extra_tensors else "timm"


def export(
    weights: Weights, folder: Path, target: str, dtype: str, scheme: str | None, overrides: dict[str, Any]
) -> list[str]:
    """Writes a new folder for `target`: timm, transformers, peft or vit2d. For onnx it writes a file.

    Returns what the user should know.
    """
    require_vit(weights)
    if target != "vit2d":
        weights = weights.as_result()
    if target == "onnx":
        if scheme or dtype != "fp32":
            raise InputError("an ONNX file is written in fp32: leave out --dtype and --quantize")
        return export_onnx(weights, folder, overrides)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists: export to a new or empty folder")
    if scheme and target != "vit2d":
        raise InputError(f"{target} cannot read quantized weights: leave out --format")
    if target != "vit2d":
        weights = in_original_units(weights)
    quantization = str(Scheme.parse(scheme)) if scheme else None
    weights, arguments = resolve_arguments(weights, overrides)
    arguments["quantization"] = quantization
    arguments["lora"] = weights.known_fields.get("lora") if target == "peft" else None  # other formats get them merged
    meta_model = VisionTransformer2D(grid=Grid(device="meta"), **arguments)

    description, notes = _description_for(target, weights, meta_model.architecture, dtype)
    plan = WRITERS[target](description)
    require_unchanged_bases(weights)
    state = _backbone_state(weights, meta_model, plan.key_pattern, dtype)
    if description.backbone_prefix:
        state = {description.backbone_prefix + name: tensor for name, tensor in state.items()}
        for name, extra in weights.extra_tensors.items():
            state[name] = extra.load().to(_DTYPES[dtype] if extra.dtype.is_floating_point else extra.dtype)
    if plan.convert_state is not None:
        state = plan.convert_state(state)
    _write_folder(folder, plan, state, description)
    return weights.notes + notes + plan.notes


def _description_for(target: str, weights: Weights, spec: Architecture, dtype: str) -> tuple[Description, list[str]]:
    """Returns the description of what `target` gets, and notes on what it cannot hold."""
    notes = []
    if target in ("timm", "peft"):  # timm would fill in a mean of its own
        require_preprocessing(weights)
    preprocessing = weights.preprocessing and weights.preprocessing.for_channels(spec.in_chans)
    if preprocessing and preprocessing.value_range is not None and target != "vit2d":
        low, high = preprocessing.value_range
        notes.append(f"{target}'s transforms read 8 bits. Scale deep pixels yourself: {low:g} to 0 and {high:g} to 1")

    head_names = weights.class_names if spec.num_classes else None
    if weights.extra_tensors and target == "vit2d":
        description = Description(spec, preprocessing, weights.class_names, weights.task, weights.backbone_prefix)
    elif weights.extra_tensors:
        description = Description(spec, preprocessing, head_names)
        left_out = some_of(list(weights.extra_tensors), 2)
        notes.append(f"{target} gets the ViT alone, without {left_out}. --format vit2d keeps all.")
    else:
        description = Description(spec, preprocessing, head_names, weights.task)
        if weights.task is not None and weights.task["name"] == "multilabel":
            notes.append("each logit is a tag of its own: take their sigmoids, not their softmax")

    if has_regression_head(weights) and dtype != "fp32" and target != "vit2d":
        notes.append(f"the head stays in fp32. Run it so: {dtype} has too few digits for numbers in their own units")
    if target == "peft" and spec.lora is not None:
        base, base_notes = base_of_adapters(weights, spec)
        description = replace(description, base=base)
        notes += base_notes
    return description, notes


def _backbone_state(
    weights: Weights, meta_model: VisionTransformer2D, key_pattern: str, dtype: str
) -> dict[str, Tensor]:
    """Reads the tensors whose keys match, and casts or quantizes them as the model stores them."""
    tensors = adapt(weights, meta_model.architecture).tensors
    model_slots = state_dict_slots(meta_model)
    check_keys(weights.origin, {slot.name: slot.layout.shape for slot in model_slots}, tensors)
    state: dict[str, Tensor] = {}
    for slot in model_slots:
        if not re.search(key_pattern, slot.name):
            continue
        tensor = tensors[slot.name].load()
        if isinstance(slot.owner, SplitLinear) and slot.owner.scheme and slot.attribute == "weight":
            state |= _quantized_state(slot.name.removesuffix("weight"), tensor, slot.owner.scheme)
            continue
        stays_fp32 = has_regression_head(weights) and slot.name.startswith("head.")
        state[slot.name] = tensor.to(torch.float32 if stays_fp32 else _DTYPES[dtype])
        if not state[slot.name].isfinite().all():
            raise InputError(f"{slot.name} has values that are not finite in {dtype}")
    return state


def _write_folder(folder: Path, plan: Export, state: dict[str, Tensor], description: Description) -> None:
    """Writes to a temporary folder first, so that a failure leaves no partial export."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export") as scratch:
        staged = Path(scratch, "export")
        staged.mkdir()
        if plan.has_description:
            save_weights(staged / plan.file_name, state, description)
        else:
            _write_safetensors(staged / plan.file_name, state, {"format": "pt"})
        for name, content in plan.files.items():
            (staged / name).write_text(json.dumps(content, indent=2) + "\n")
        if folder.exists():
            for path in staged.iterdir():
                shutil.move(path, folder)
        else:
            staged.rename(folder)


def _write_safetensors(path: Path, state: dict[str, Tensor], header: dict[str, str]) -> None:
    with replacing(path) as partial:
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, partial, header)


def _quantized_state(layer: str, weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    parts = scheme.encode(weight)
    if scheme.kind == "int4":
        parts["weight"] = pack_nibbles(parts["weight"])
    elif scheme.kind == "fp8":
        parts["weight"] = parts["weight"].view(torch.float8_e4m3fn)
    return {layer + name: part for name, part in parts.items()}
