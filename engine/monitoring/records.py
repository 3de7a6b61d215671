"""Scores as people read them."""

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


_PERCENT = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced_accuracy": "balanced accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "auc": "AUC",
    "map": "mAP",
    "ap": "AP",
    "miou": "mIoU",
    "iou": "IoU",
    "dice": "Dice",
    "pixel_accuracy": "pixel accuracy",
}
_PLAIN = {"mae": "MAE", "rmse": "RMSE", "r2": "R2"}


def score_title(name: str) -> str:
    averaged = "EMA " if name.startswith("val_ema_") else ""
    return averaged + (_PERCENT | _PLAIN).get(_bare(name), _bare(name))


def value_text(name: str, value: object) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else "-" if value is None else str(value)
    if _bare(name) in _PERCENT:
        return f"{value:.2f}%"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 else f"{value:.5g}"


def score_text(name: str, value: float) -> str:
    return f"{score_title(name)} {value_text(name, value)}"


def _bare(name: str) -> str:
    return name.removeprefix("val_").removeprefix("ema_")
