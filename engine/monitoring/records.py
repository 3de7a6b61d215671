"""How a record's values are named: as tags in TensorBoard and trackers, and as text for people."""

from typing import Any

Record = dict[str, Any]  # a line of metrics.jsonl

_UNCHARTED = ("step", "val_samples", "val_ema_samples")
_SPEED = ("images_per_second", "tflops", "peak_memory_mb", "data_wait")
_PERCENT_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "knn": "kNN",
    "agreement": "agreement with the teacher",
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
_OTHER_TITLES = {
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R2",
    "effective_rank": "effective rank",
    "prototypes_used": "prototypes used",
}


def scalars_of(record: Record, best_metric: str) -> dict[str, float]:
    """Returns the record's values by tag. `best_metric` names the score that chooses the best checkpoint."""
    scalars = {_tag(name): value for name, value in record.items() if name not in _UNCHARTED}
    # TensorBoard opens its groups in alphabetical order, so this one comes first.
    overview = {f"overview/{name}": value for name, value in record.items() if name in ("loss", best_metric)}
    return scalars | overview


def loss_terms(record: Record) -> list[str]:
    """Returns the keys of the training loss's named terms. fp16's `loss_scale` only looks like one."""
    return [name for name in record if name.startswith("loss_") and name != "loss_scale"]


def score_title(name: str) -> str:
    """Returns a score's name for people, such as `EMA top-1` for `val_ema_top1`."""
    score = _without_prefixes(name)
    title = (_PERCENT_TITLES | _OTHER_TITLES).get(score, score)
    return f"EMA {title}" if name.startswith("val_ema_") else title


def value_text(name: str, value: object) -> str:
    """Formats the value of the score `name`."""
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if _without_prefixes(name) in _PERCENT_TITLES:
        return f"{value:.2f}%"
    if _without_prefixes(name) == "prototypes_used":
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 else f"{value:.5g}"


def score_text(name: str, value: float) -> str:
    """Returns a score's title and value, such as `top-1 96.70%`."""
    return f"{score_title(name)} {value_text(name, value)}"


def _tag(name: str) -> str:
    if name.startswith("val_"):
        return name.replace("val_", "val/", 1)
    return f"speed/{name}" if name in _SPEED else f"train/{name}"


def _without_prefixes(name: str) -> str:
    return name.removeprefix("val_").removeprefix("ema_")
