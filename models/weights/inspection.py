"""Describing weights, and finding out whether they load, without a model in memory."""

from collections.abc import Mapping
from typing import Any

from ..architecture import Architecture, Role, options
from ..errors import InputError, some_of
from ..parallel import Grid
from ..vit import VisionTransformer2D
from .adapt import fit, refuse_other_architecture
from .bases import require_unchanged_bases
from .contents import Weights
from .load import check_fit, wanted_shapes
from .open import arguments_for, require_vit

_ALWAYS_SHOWN = ("img_size", "patch_size", "in_chans", "num_classes", *options(Role.SIZE))


def describe(weights: Weights, overrides: Mapping[str, Any] | None = None) -> str:
    verdict, unexplained = _try_loading(weights, overrides or {})
    facts = {"num_heads": "not recorded", **weights.facts}
    shown = {
        name: value for name, value in facts.items() if name in _ALWAYS_SHOWN or value != getattr(Architecture, name)
    }
    lines = {
        "source": weights.origin,
        "format": weights.format,
        "loads": verdict,
        "parameters": f"{weights.parameters:,} in {len(weights.tensors)} tensors",
        "dtypes": ", ".join(weights.dtypes),
        "architecture": ", ".join(f"{name}={value}" for name, value in sorted(shown.items()) if name != "lora"),
        "preprocessing": weights.preprocessing or "not recorded",
        "classes": some_of(weights.class_names or []) or "not recorded",
        "unused keys": some_of([*unexplained, *weights.unused]) or ("none" if verdict == "yes" else "not known"),
    }
    if weights.task is not None:
        lines["task"] = weights.task["name"]
    if weights.beside:
        lines["beside it"] = some_of(list(weights.beside), 3)
    if facts.get("lora"):
        lines["adapters"] = facts["lora"]
    if weights.base is not None and weights.opened_base is not None:
        lines["base"] = f"{weights.opened_base.location}, fingerprint {weights.base.fingerprint[:16]}"
    return "\n".join(f"{label:<14}{text}" for label, text in [*lines.items(), *(("note", n) for n in weights.notes)])


def _try_loading(weights: Weights, overrides: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Also returns the keys that have no place in the model."""
    unexplained: list[str] = []
    try:
        require_vit(weights)
        require_unchanged_bases(weights)
        outline = VisionTransformer2D(grid=Grid(device="meta"), **arguments_for(weights, overrides))
        refuse_other_architecture(weights, outline.architecture, strict=True)
        fitted = fit(weights, outline.architecture)
        wanted = wanted_shapes(outline, fitted)
        unexplained = [name for name in fitted.tensors if name not in wanted]
        check_fit(weights.origin, wanted, fitted.tensors)
    except InputError as error:
        return f"no: {error}", unexplained
    return "yes", []
