"""What was understood of the data, for the start-up summary and for `vit2d data`."""

import numpy as np

from ...models.errors import some_of
from ...models.preprocessing import Preprocessing
from ..build import TaskModel
from ..data import known_labels
from ..loaders import Feed
from ..printable import printable
from .training_data import TrainingData

Line = tuple[str, str]  # a title, and its text
_LOPSIDED = 10  # the largest class over the smallest
_MOSTLY_PADDING = 0.5


def as_text(lines: list[Line]) -> str:
    return "\n".join(f"{title:<12}{printable(text)}" for title, text in lines)


def data_lines(data: TrainingData, preprocessing: Preprocessing, most_names: int = 12) -> list[Line]:
    splits, source = data.splits, data.builder.config.data.source
    notes = [
        f"{title}: {origin}"
        for title, origin, samples in zip(
            ("training", "validation"), splits.origins, (splits.train, splits.val), strict=True
        )
        if origin and len(samples)
    ]
    notes += splits.notes
    if splits.shards is not None and data.order.shards is None and data.order.shuffle:
        notes.append("the shards are sorted by class, so samples are drawn from all at once. Mixed ones read faster")
    return [
        ("data", f"{source}: {len(splits.train):,} training and {len(splits.val):,} validation samples"),
        *(("", note) for note in notes),
        *_label_lines(data, most_names),
        ("pixels", str(preprocessing)),
        *(("", note) for note in data.pixel_notes),
    ]


def window_lines(task_model: TaskModel, val: Feed) -> list[Line]:
    if val.windows is None or not val.samples or task_model.resizes_masks:
        return []
    height, width = task_model.architecture.image_shape
    filled = np.mean([min(1, rows / height) * min(1, columns / width) for rows, columns in val.windows.sizes])
    if filled < _MOSTLY_PADDING:
        return [("", f"pictures fill {filled:.0%} of the model's input: lower model.img_size, or set data.fit=resize")]
    if len(val.windows) > val.samples:
        return [("", f"pictures keep their scale, and validation takes {len(val.windows):,} windows: see data.fit")]
    return []


def _label_lines(data: TrainingData, most: int) -> list[Line]:
    """Of the training samples, if their labels are known without reading them."""
    labels, names = known_labels(data.splits.train), data.splits.classes
    if labels is None or data.kind not in ("class", "tags", "numbers"):
        return []
    if data.kind == "numbers":
        spans = zip(names, labels.min(0), labels.max(0), strict=True)
        return [("numbers", some_of([f"{name} from {low:g} to {high:g}" for name, low, high in spans], most))]
    counts = np.bincount(labels, minlength=len(names)) if data.kind == "class" else np.count_nonzero(labels, axis=0)
    listing = some_of([f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)], most)
    if data.kind == "tags":
        return [("tags", listing)]
    lines, settings, filled = [("classes", listing)], data.builder.config.task, counts[counts > 0]
    if empty := [name for name, count in zip(names, counts, strict=True) if not count]:
        lines.append(("", f"without training samples: {some_of(empty)}"))
    is_left_alone = settings.best is None and settings.class_weights is None and not settings.balanced_sampling
    if is_left_alone and settings.own is None and filled.max() >= _LOPSIDED * filled.min():
        sizes = f"classes have from {filled.min():,} to {filled.max():,} samples"
        lines.append(
            ("", f"{sizes}, and top-1 favours the large ones: see task.class_weights and task.balanced_sampling")
        )
    return lines
