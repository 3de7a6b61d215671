"""Describes weights, and finds out whether they load, without a model in memory."""

from collections.abc import Mapping
from typing import Any

from ..architecture import Architecture, Role, options
from ..errors import InputError, some_of
from ..parallel import Grid
from ..vit import VisionTransformer2D
from .adapt import adapt, require_same_architecture
from .arguments import require_vit, resolve_arguments
from .bases import require_unchanged_bases
from .contents import Weights
from .load import check_keys, expected_shapes

_ALWAYS_SHOWN = ("img_size", "patch_size", "in_chans", "num_classes", *options(Role.SIZE))


def describe(weights: Weights, overrides: Mapping[str, Any] | None = None) -> str:
    """Returns the text that `vit2d inspect` prints."""
    verdict = "yes"
    unexpected: list[str] = []
    try:
        require_vit(weights)
        require_unchanged_bases(weights)
        weights, arguments = resolve_arguments(weights, overrides or {})
        meta_model = VisionTransformer2D(grid=Grid(device="meta"), **arguments)
        require_same_architecture(weights, meta_model.architecture, strict=True)
        adapted = adapt(weights, meta_model.architecture)
        expected = expected_shapes(meta_model, adapted)
        unexpected = [name for name in adapted.tensors if name not in expected]
        check_keys(weights.origin, expected, adapted.tensors)
    except InputError as error:
        verdict = f"no: {error}"
    return _table(weights, verdict, unexpected)


def _table(weights: Weights, verdict: str, unexpected: list[str]) -> str:
    known = {"num_heads": "not recorded", **weights.known_fields}
    shown = {
        name: value for name, value in known.items() if name in _ALWAYS_SHOWN or value != getattr(Architecture, name)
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
        "unused keys": some_of([*unexpected, *weights.unused]) or ("none" if verdict == "yes" else "not known"),
    }
    if weights.task is not None:
        lines["task"] = weights.task["name"]
    if weights.extra_tensors:
        lines["beside it"] = some_of(list(weights.extra_tensors), 3)
    if known.get("lora"):
        lines["adapters"] = known["lora"]
    if weights.base is not None and weights.opened_base is not None:
        lines["base"] = f"{weights.opened_base.location}, fingerprint {weights.base.fingerprint[:16]}"
    rows = [*lines.items(), *(("note", note) for note in weights.notes)]
    return "\n".join(f"{label:<14}{text}" for label, text in rows)
