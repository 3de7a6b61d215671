"""Opening the data that a config names."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from ....models.errors import InputError
from ....models.parallel import World
from ...config import DataConfig
from ..builtin import open_digits
from ..labels import LabelKind
from ..masks import MaskCoding
from ..splits import Files, Samples, Splits, at_most, hold_out
from .custom import open_custom
from .folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, index_folders, index_unlabelled
from .lists import Index, index_lists
from .mask_folders import open_masks
from .mosaics import open_mosaics
from .small_sets import open_torchvision

# Beside `custom`, which can give any kind. A source that is not named here has one class for each sample.
_SOURCES_WITH = {
    "tags": ("list", "fashion_mosaics"),
    "numbers": ("list", "fashion_mosaics"),
    "mask": ("masks", "fashion_mosaics"),
    "any": (),
}
_NEEDS = {"class": "one class", "tags": "tags", "numbers": "numbers", "mask": "a mask", "any": "a label of its own"}


def open_data(
    data: DataConfig,
    world: World,
    kind: LabelKind = "class",
    coding: MaskCoding | None = None,
    names: list[str] | None = None,
) -> Splits:
    """Without a ready split, `val_fraction` of the data is held out. `coding` and `names` are a trained model's."""
    _refuse_other_labels(data.source, kind)
    if data.source == "digits":
        splits = open_digits()
    elif data.source == "custom":
        splits = open_custom(data, kind)
    elif data.source == "fashion_mosaics":
        splits = open_mosaics(data, world, kind)
    elif data.source in ("folder", "video", "list", "masks"):
        if not all(value is None or isinstance(value, str | os.PathLike) for value in (data.train, data.val)):
            raise InputError("data.train and data.val should be paths here. For a Dataset, set data.source to custom.")
        splits = (
            open_masks(data, world, kind, coding)
            if data.source == "masks"
            else _from_files(data, world, kind, names or [])
        )
    else:
        splits = open_torchvision(data, world)
    train, val = at_most(splits.train, data.max_train_samples), at_most(splits.val, data.max_val_samples)
    if kind == "none":
        return replace(splits, train=train, val=val, classes=[])
    if data.classes and len(data.classes) != len(splits.classes):
        raise InputError(f"data.classes has {len(data.classes)} names, and {data.source} has {len(splits.classes)}")
    return replace(splits, train=train, val=val, classes=list(data.classes) or splits.classes)


def _refuse_other_labels(source: str, kind: LabelKind) -> None:
    if source == "custom" or kind == "none":
        return
    if kind == "class" and source in ("masks", "fashion_mosaics"):
        raise InputError(
            f"data.source {source} does not have one class for each image. Set task.name, as to segmentation."
        )
    if kind != "class" and source not in _SOURCES_WITH[kind]:
        others = " or ".join([*_SOURCES_WITH[kind][:1], "custom"])
        raise InputError(
            f"this task needs {_NEEDS[kind]} for each image, which {source} lacks. Set data.source to {others}."
        )


def _from_files(data: DataConfig, world: World, kind: LabelKind, names: list[str]) -> Splits:
    suffixes = VIDEO_SUFFIXES if data.source == "video" else IMAGE_SUFFIXES

    def index() -> Index:
        if data.source == "list":
            return index_lists(data, kind, names)
        if kind == "none":
            return Index(*index_unlabelled(data, suffixes), classes=[])
        return Index(*index_folders(data, suffixes))

    found = world.on_first_rank(index)
    digest = hashlib.sha256()
    for files in (found.train, found.val):
        digest.update(files.names + files.labels.tobytes() if files else b"")
    train = found.train or Files.of(Path(), [])
    parts: tuple[Samples, Samples] = (
        (train, found.val) if found.val else hold_out(train, train.labels, data.val_fraction)
    )
    return Splits(*parts, found.classes, fingerprint=digest.hexdigest()[:16], notes=list(found.notes))
