"""Checks on the classes that a source found: whether the user can have meant them, and how they are ordered."""

import os
import re

import numpy as np

from ...models.errors import InputError, some_of
from ..config import DataConfig
from .splits import Named, Splits, known_labels, unwrapped

MISSING_LABELS = ("na", "n/a", "nan", "null")  # how a missing value is written, in lower case
_MISSING_CLASSES = (*MISSING_LABELS, "#n/a", "<na>")
_FILES_LOOKED_AT = 64
_IF_MEANT = "If this is meant, list the classes in data.classes."
_LABELS_OF_OTHER_TASKS = {"regression": r"-?\d*[.,]\d+", "multilabel": r".*\w[;|] ?\w.*|\[.*\]"}


def check_folder_classes(splits: Splits, data: DataConfig) -> None:
    """Raises InputError if the folders that were taken for classes are unlikely to be classes."""
    if data.classes:
        return
    _refuse_one_class(splits, f"If the classes lie in '{splits.classes[0]}', point data.root there.")
    _refuse_class_per_sample(splits, data, "Point data.root at the class folders")
    _refuse_paired_files(splits)


def check_column_classes(splits: Splits, data: DataConfig, unlabelled: str | None = None) -> None:
    """Raises InputError if a column's values are unlikely to be classes. `unlabelled` is one more mark for no label."""
    if data.classes:
        return
    names = splits.classes
    origin = splits.origins[0]
    _refuse_one_class(splits, "See data.columns.label.")
    for task, pattern in _LABELS_OF_OTHER_TASKS.items():
        odd = [name for name in names if re.fullmatch(pattern, name)]
        if 3 * len(odd) > len(names) or any(_is_made_of_others(name, set(names)) for name in odd[:100]):
            raise InputError(f"{origin} has labels such as '{odd[0]}', which are for task.name={task}. {_IF_MEANT}")
    missing = [name for name in names if name.lower() in _MISSING_CLASSES or name == unlabelled]
    if missing:
        raise InputError(
            f"{origin} has the label '{missing[0]}', which tends to mean that there is none. Remove those rows. "
            f"{_IF_MEANT}"
        )
    _refuse_class_per_sample(splits, data, "Name the labels' column in data.columns.label")
    _refuse_several_classes_per_file(splits)


def _refuse_paired_files(splits: Splits) -> None:
    """Refuses folders whose first files all come in pairs, such as x.jpg and x.png, as images and masks do."""
    files, _ = unwrapped(splits.train)
    assert isinstance(files, Named)
    names = [files.name(index) for index in range(min(len(files), _FILES_LOOKED_AT))]
    stems = [os.path.splitext(name)[0] for name in names]
    if len(names) > 1 and stems[::2] == stems[1::2]:
        raise InputError(
            f"in {splits.origins[0]}, the files come in pairs such as {names[0]} and {names[1]}, and both would be "
            f"trained on. For masks, set task.name=segmentation and data.source=masks. {_IF_MEANT}"
        )


def _refuse_several_classes_per_file(splits: Splits) -> None:
    files, rows = unwrapped(splits.train)
    labels = known_labels(splits.train)
    if not isinstance(files, Named) or labels is None:
        return
    distinct, firsts, file_of = np.unique(files.first_rows()[rows], return_index=True, return_inverse=True)
    mixed = np.unique(file_of[labels != labels[firsts[file_of]]])
    if 3 * len(mixed) > len(distinct):
        raise InputError(
            f"{splits.origins[0]} gives {len(mixed):,} files several classes, such as "
            f"{files.name(distinct[mixed[0]])}. That is for task.name=multilabel. {_IF_MEANT}"
        )


def _refuse_one_class(splits: Splits, advice: str) -> None:
    if len(splits.classes) == 1:
        raise InputError(
            f"{splits.origins[0]} has only the class '{splits.classes[0]}'. {advice} Without labels, set task.name=mae."
        )


def _refuse_class_per_sample(splits: Splits, data: DataConfig, advice: str) -> None:
    names = splits.classes
    is_whole = data.max_train_samples is None
    if is_whole and len(names) > 3 and len(splits.train) + len(splits.val) < 1.1 * len(names):
        raise InputError(
            f"{splits.origins[0]} has about as many classes as samples: {some_of(names, 3)}. {advice}, or set "
            f"task.name to regression or mae. {_IF_MEANT}"
        )


def _is_made_of_others(name: str, names: set[str]) -> bool:
    """Returns whether a label is like cat;outdoor beside cat, or like 12.5 among whole numbers."""
    if re.fullmatch(_LABELS_OF_OTHER_TASKS["regression"], name):
        return all(re.fullmatch(r"-?[\d.,]+", other) for other in names)
    return any(part.strip() in names for part in re.split("[;|]", name)) and bool(re.search("[;|]", name))


def are_grouped(splits: Splits) -> bool:
    """Returns whether the training samples are sorted by class, so that a shuffle window would hold few classes."""
    labels = known_labels(splits.train)
    if labels is None or labels.ndim > 1 or len(splits.classes) < 2 or len(labels) < 2:
        return False
    by_chance = ((np.bincount(labels) / len(labels)) ** 2).sum()
    same_as_previous = (labels[1:] == labels[:-1]).mean()
    return bool(same_as_previous > (1 + by_chance) / 2)
