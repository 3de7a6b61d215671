"""The names under which a record's values are charted, in TensorBoard and in trackers."""

from typing import Any

Record = dict[str, Any]
_UNCHARTED = ("step", "val_samples", "val_ema_samples")
_SPEED = ("images_per_second", "tflops", "peak_memory_mb", "data_wait")


def scalars_of(record: Record, goal: str) -> dict[str, float]:
    """Returns the record's values by tag. `goal` names the score that chooses the best checkpoint."""
    scalars = {_tag(name): value for name, value in record.items() if name not in _UNCHARTED}
    # TensorBoard opens its groups in alphabetical order, so this one comes first.
    overview = {f"overview/{name}": value for name, value in record.items() if name in ("loss", goal)}
    return scalars | overview


def _tag(name: str) -> str:
    if name.startswith("val_"):
        return name.replace("val_", "val/", 1)
    return f"speed/{name}" if name in _SPEED else f"train/{name}"
