"""Writing weights as ordinary files that timm, transformers or vit2d load."""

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

from ..atomic import replacing
from ..errors import InputError, some_of
from ..layers import Scheme, SplitLinear
from ..parallel import Grid, pack_nibbles
from ..vit import VisionTransformer2D
from .adapt import fit
from .bases import require_unchanged_bases
from .contents import Description, Weights
from .formats import WRITERS, base_of_adapters
from .load import check_fit, timm_slots
from .onnx_export import export_onnx
from .open import arguments_for, require_preprocessing, require_vit
from .sources import find
from .units import gives_numbers, in_own_units

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def save_weights(path: Path, state: dict[str, Tensor], description: Description) -> None:
    """One safetensors file, complete or absent. Its header describes the model."""
    _write_safetensors(path, state, {"format": "pt", "vit2d": json.dumps(description.to_json())})


def require_finished(source: Path) -> None:
    """Refuses a run's folder whose status.json says that the run has not reached its end."""
    run = source.parent if source.name == "checkpoints" else source
    try:
        status = json.loads((run / "status.json").read_bytes())["status"]
    except (OSError, ValueError, TypeError, KeyError):
        return  # it is no run, or does not say
    how = {"running": "is still running or was killed", "stopped": "was stopped", "failed": "failed"}.get(str(status))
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
    return "vit2d" if scheme or weights.beside else "timm"


def export(
    weights: Weights, folder: Path, target: str, dtype: str, scheme: str | None, overrides: dict[str, Any]
) -> list[str]:
    """Writes a new folder for `target`: timm, transformers, peft or vit2d. For onnx it writes a file.

    Returns what the user should know.
    """
    require_vit(weights)
    if target == "onnx":
        if scheme or dtype != "fp32":
            raise InputError("an ONNX file is written in fp32: leave out --dtype and --quantize")
        return export_onnx(weights, folder, overrides)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists: export to a new or empty folder")
    if scheme and target != "vit2d":
        raise InputError(f"{target} cannot read quantized weights: leave out --format")
    if target != "vit2d":
        weights = in_own_units(weights)
    quantization = str(Scheme.parse(scheme)) if scheme else None
    arguments: dict[str, Any] = arguments_for(weights, overrides) | {"quantization": quantization}
    arguments["lora"] = weights.facts.get("lora") if target == "peft" else None
    outline = VisionTransformer2D(grid=Grid(device="meta"), **arguments)
    spec = outline.architecture
    notes = list(weights.notes)
    if target in ("timm", "peft"):  # timm would fill in a mean of its own
        require_preprocessing(weights)
    preprocessing = weights.preprocessing and weights.preprocessing.for_channels(spec.in_chans)
    if preprocessing and preprocessing.value_range is not None and target != "vit2d":
        low, high = preprocessing.value_range
        notes.append(f"{target}'s transforms read 8 bits. Scale deep pixels yourself: {low:g} to 0 and {high:g} to 1")
    description = Description(
        spec, preprocessing, weights.class_names if spec.num_classes or weights.beside else None, weights.task
    )
    if weights.beside and target == "vit2d":
        description = replace(description, backbone_prefix=weights.backbone_prefix)
    elif weights.beside:
        description = Description(spec, preprocessing, weights.class_names if spec.num_classes else None)
        notes.append(
            f"{target} gets the ViT alone, without {some_of(list(weights.beside), 2)}. --format vit2d keeps all."
        )
    elif weights.task is not None and weights.task["name"] == "multilabel":
        notes.append("each logit is a tag of its own: take their sigmoids, not their softmax")
    if gives_numbers(weights) and dtype != "fp32" and target != "vit2d":
        notes.append(f"the head stays in fp32. Run it so: {dtype} has too few digits for numbers in their own units")
    if target == "peft" and spec.lora is not None:
        base, of_base = base_of_adapters(weights, spec)
        description, notes = replace(description, base=base), notes + of_base
    written = WRITERS[target](description)
    notes += written.notes

    require_unchanged_bases(weights)
    tensors = fit(weights, spec).tensors
    check_fit(weights.origin, {slot.name: slot.layout.shape for slot in timm_slots(outline)}, tensors)
    state: dict[str, Tensor] = {}
    for slot in timm_slots(outline):
        if not re.search(written.takes, slot.name):
            continue
        tensor = tensors[slot.name].load()
        if isinstance(slot.owner, SplitLinear) and slot.owner.scheme and slot.attribute == "weight":
            state |= _quantized(slot.name.removesuffix("weight"), tensor, slot.owner.scheme)
        else:
            is_precise = gives_numbers(weights) and slot.name.startswith("head.")
            state[slot.name] = tensor.to(torch.float32 if is_precise else DTYPES[dtype])
            if not state[slot.name].isfinite().all():
                raise InputError(f"{slot.name} has values that are not finite in {dtype}")

    if description.backbone_prefix:
        state = {description.backbone_prefix + name: tensor for name, tensor in state.items()}
        for name, stored in weights.beside.items():
            state[name] = stored.load().to(DTYPES[dtype] if stored.dtype.is_floating_point else stored.dtype)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export") as scratch:
        staged = Path(scratch, "export")
        staged.mkdir()
        state = state if written.renamed is None else written.renamed(state)
        if written.is_described:
            save_weights(staged / written.file_name, state, description)
        else:
            _write_safetensors(staged / written.file_name, state, {"format": "pt"})
        for name, content in written.files.items():
            (staged / name).write_text(json.dumps(content, indent=2) + "\n")
        if folder.exists():
            for path in staged.iterdir():
                shutil.move(path, folder)
        else:
            staged.rename(folder)
    return notes


def _write_safetensors(path: Path, state: dict[str, Tensor], header: dict[str, str]) -> None:
    with replacing(path) as partial:
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, partial, header)


def _quantized(layer: str, weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    parts = scheme.encode(weight)
    if scheme.kind == "int4":
        parts["weight"] = pack_nibbles(parts["weight"])
    elif scheme.kind == "fp8":
        parts["weight"] = parts["weight"].view(torch.float8_e4m3fn)
    return {layer + name: part for name, part in parts.items()}
