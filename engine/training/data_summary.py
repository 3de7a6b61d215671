"""What was understood of the data, for the start-up summary and for `vit2d data`."""

import numpy as np

from ...models.preprocessing import Preprocessing
from ..build import TaskModel
from ..data import Line, known_labels
from ..loaders import EvalLoader
from ..printable import printable
from .training_data import TrainingData

_IMBALANCE = 10  # the largest class over the smallest
_MOSTLY_PADDING = 0.5


def as_text(lines: list[Line]) -> str:
    return "\n".join(f"{title:<12}{printable(text)}" for title, text in lines)


def data_lines(data: TrainingData, preprocessing: Preprocessing, max_names: int = 12) -> list[Line]:
    """Returns the lines on the samples, their labels and their pixels."""
    splits = data.splits
    source = data.builder.config.data.source
    notes = [
        f"{title}: {origin}"
        for title, origin, samples in zip(
            ("training", "validation"), splits.origins, (splits.train, splits.val), strict=True
        )
        if origin and len(samples)
    ]
    notes += splits.notes
    if data.order.size > len(splits.train):
        notes.append(f"an epoch takes {data.order.size:,} windows, from each sample in proportion to its size")
    if splits.shards is not None and data.order.shards is None and data.order.shuffle:
        notes.append("the shards are sorted by class, so samples are drawn from all at once. Mixed ones read faster")
    return [
        ("data", f"{source}: {len(splits.train):,} training and {len(splits.val):,} validation samples"),
        *(("", note) for note in notes),
        *_label_lines(data, max_names),
        ("pixels", str(preprocessing)),
        *(("", note) for note in data.pixel_notes),
    ]


def window_lines(task_model: TaskModel, val: EvalLoader) -> list[Line]:
    """Returns a note if the images are much smaller than the model's input, or need several windows."""
    if val.windows is None or not val.samples or task_model.fit == "resize":
        return []
    shape = task_model.architecture.sample_shape[1:]
    filled = np.minimum(1, np.divide([sizes.scaled for sizes in val.windows.sizes], shape)).prod(1).mean()
    if len(shape) == 3:
        return [("", f"volumes fill {filled:.0%} of a window, and validation takes {len(val.windows):,} windows")]
    if filled < _MOSTLY_PADDING:
        return [("", f"images fill {filled:.0%} of the model's input: lower model.img_size, or set data.fit=resize")]
    if len(val.windows) > val.samples:
        return [("", f"images keep their scale, and validation takes {len(val.windows):,} windows: see data.fit")]
    return []


def _label_lines(data: TrainingData, max_names: int) -> list[Line]:
    """Returns the lines on the training labels, if those are known without reading the samples."""
    labels = known_labels(data.splits.train)
    field = data.fields.main
    if labels is None:
        return []
    lines = field.summary(labels, data.splits.classes, max_names)
    section = data.builder.config.task
    is_left_alone = section.own is None and not (section.best or section.given_keys or section.balanced_sampling)
    if not field.is_one_of_names or not is_left_alone:
        return lines
    _, counts = np.unique(labels, return_counts=True)
    if counts.max() >= _IMBALANCE * counts.min():
        sizes = f"classes have from {counts.min():,} to {counts.max():,} samples"
        advice = "see task.class_weights and task.balanced_sampling"
        lines.append(("", f"{sizes}, and top-1 favours the large ones: {advice}"))
    return lines
