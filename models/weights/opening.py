"""Opening any source as tensors in timm's layout, and describing it."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError, some_of
from .contents import Source, Weights, dtype_name
from .detection import complete, usual_heads
from .formats import READERS
from .formats.own import own_description, set_backbone_apart
from .scales import fold_scales
from .sources import WeightsSource, locate


def open_weights(source: WeightsSource, *, ema: bool = False, num_heads: int | None = None) -> Weights:
    return convert(locate(source, ema), num_heads)


def convert(found: Source, num_heads: int | None) -> Weights:
    found.num_heads = num_heads
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in found.tensors.values()})
    try:
        own = own_description(found)
        beside = set_backbone_apart(found, own)
        folded = fold_scales(found, own.architecture.quantization if own else None)
        weights = next((weights for read in READERS if (weights := read(found)) is not None), None)
    except InputError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{found.origin} is incomplete or malformed: {error!r}") from None
    if weights is None:
        raise InputError(
            f"{found.origin} is not a Vision Transformer in a layout that vit2d knows. "
            f"Its keys: {some_of(list(found.tensors), 3) or 'none'}"
        )
    weights.origin, weights.dtypes = found.origin, dtypes
    weights.unused += folded.unused
    weights.beside |= beside
    if folded.schemes:
        weights.format += f", quantized ({', '.join(sorted(folded.schemes))})"
    complete(weights)
    return weights


def require_vit(weights: Weights) -> None:
    if weights.backbone_prefix is None:
        raise InputError(
            f"{weights.origin} is of a Task's own model, with no ViT in it. `load_weights` can fill that model."
        )


def arguments_for(weights: Weights, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the model that the weights were made for, with `overrides` on top."""
    arguments = {**weights.facts, **overrides}
    for needed in ("embed_dim", "img_size"):
        if needed not in arguments:
            raise InputError(f"{weights.origin} does not show its {needed}: set model.{needed}")
    if "num_heads" not in arguments:
        arguments["num_heads"] = heads = usual_heads(arguments["embed_dim"])
        if heads is None:
            raise InputError(f"{weights.origin} does not record its number of heads: set model.num_heads")
        weights.notes.append(f"the file does not record its number of heads: {heads} assumed (model.num_heads)")
    return arguments


def describe(weights: Weights) -> str:
    facts = {"num_heads": "not recorded", **weights.facts}
    lines = {
        "source": weights.origin,
        "format": weights.format,
        "parameters": f"{weights.parameters:,} in {len(weights.tensors)} tensors",
        "dtypes": ", ".join(weights.dtypes),
        "architecture": ", ".join(f"{name}={value}" for name, value in sorted(facts.items()) if value is not None),
        "preprocessing": weights.preprocessing or "not recorded",
        "classes": some_of(weights.class_names or []) or "not recorded",
        "unused keys": some_of(weights.unused) or "none",
    }
    if weights.task is not None:
        lines["task"] = weights.task["name"]
    if weights.beside:
        lines["beside it"] = some_of(list(weights.beside), 3)
    return "\n".join(f"{label:<14}{text}" for label, text in [*lines.items(), *(("note", n) for n in weights.notes)])
