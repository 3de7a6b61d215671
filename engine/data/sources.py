"""Opening the data that a config names."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ...models.errors import InputError
from ...models.parallel import World
from ..config.schema import DataConfig
from .builtin import open_digits, open_torchvision
from .folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, index_folders
from .lists import index_lists
from .splits import Chosen, Files, Samples, Splits, at_most, hold_out


def open_data(data: DataConfig, world: World) -> Splits:
    """Without a ready split, `val_fraction` of the data is held out."""
    if data.source == "digits":
        splits = open_digits()
    elif data.source == "custom":
        splits = _custom(data)
    elif data.source in ("folder", "video", "list"):
        splits = _from_files(data, world)
    else:
        splits = open_torchvision(data, world)
    if data.classes and len(data.classes) != len(splits.classes):
        raise InputError(f"data.classes has {len(data.classes)} names, and {data.source} has {len(splits.classes)}")
    train, val = at_most(splits.train, data.max_train_samples), at_most(splits.val, data.max_val_samples)
    return replace(splits, train=train, val=val, classes=list(data.classes) or splits.classes)


def _from_files(data: DataConfig, world: World) -> Splits:
    if not all(
        value is None or isinstance(value, str) or hasattr(value, "__fspath__") for value in (data.train, data.val)
    ):
        raise InputError("data.train and data.val should be paths here. For a Dataset, set data.source to custom.")

    def index() -> tuple[Files | None, Files | None, list[str]]:
        if data.source == "list":
            return index_lists(data)
        return index_folders(data, VIDEO_SUFFIXES if data.source == "video" else IMAGE_SUFFIXES)

    train, val, classes = world.on_first_rank(index)
    digest = hashlib.sha256()
    for files in (train, val):
        digest.update(files.names + files.labels.tobytes() if files else b"")
    train = train or Files.of(Path(), [])
    parts: tuple[Samples, Samples] = (train, val) if val else hold_out(train, train.labels, data.val_fraction)
    return Splits(*parts, classes, fingerprint=digest.hexdigest()[:16])


def _custom(data: DataConfig) -> Splits:
    for name, dataset in (("train", data.train), ("val", data.val)):
        usable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if (not usable or isinstance(dataset, str | IterableDataset)) and (name == "train" or dataset is not None):
            raise InputError(
                f"data.source custom needs data.{name} to be a Dataset with a length, from a Python config"
            )
    train: Any = data.train
    classes = data.classes or [str(name) for name in getattr(train, "classes", [])]
    if not classes:
        raise InputError("the Dataset has no `classes`: list their names in data.classes")
    if data.val is not None:
        return Splits(train, data.val, classes)
    parts: tuple[Chosen, Chosen] = hold_out(train, np.zeros(len(train)), data.val_fraction)
    return Splits(*parts, classes)
