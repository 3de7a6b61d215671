"""A user's own Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ....models.errors import InputError, some_of
from ....models.parallel import host_generators_restored
from ...config import DataConfig
from ..fields import LabelKind, item_and_label
from ..splits import Splits, held_out_of, hold_out, known_labels, number_names
from .dict_rows import as_pairs


def open_custom(data: DataConfig, kind: LabelKind) -> Splits:
    _refuse_unusable("train", data.train)
    if data.val is not None:
        _refuse_unusable("val", data.val)
    train, val, notes = data.train, data.val, []
    names = data.classes or [str(name) for name in getattr(train, "classes", [])]
    with host_generators_restored():
        if len(train) and isinstance(train[0], Mapping):
            train = as_pairs(train, data, kind, names)
            labels = f"; labels from {some_of(train.label_keys, 8)}" if train.label_keys else ""
            names, notes = train.names, [f"images from {train.input_key}{labels}"]
        if val is not None and len(val) and isinstance(val[0], Mapping):
            val = as_pairs(val, data, kind, names)
        if not names and kind == "numbers" and len(train):
            names = number_names(np.asarray(item_and_label(train, 0, kind)[1]).size)
    if not names and kind not in ("none", "any"):
        raise InputError("the Dataset has no `classes`: list their names in data.classes")
    if val is not None:
        return Splits(train, val, names, notes=notes, origins=("data.train", "data.val"))
    classes = known_labels(train) if notes else None
    parts = hold_out(train, np.zeros(len(train)) if classes is None else classes, data.val_fraction)
    return Splits(*parts, names, notes=notes, origins=held_out_of("data.train", data.val_fraction))


def _refuse_unusable(name: str, dataset: Any) -> None:
    if isinstance(dataset, Mapping) and 0 not in dataset:
        splits = some_of([repr(key) for key in dataset])
        raise InputError(f"data.{name} is a dict of {splits}. Give one of its Datasets.")
    usable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not usable or isinstance(dataset, str | IterableDataset):
        raise InputError(
            f"data.source custom needs data.{name} to be a Dataset with a length, from the Python config that "
            "--config names"
        )
