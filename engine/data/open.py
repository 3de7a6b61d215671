"""Opening the data that a config names."""

import os
from dataclasses import replace

from ...models.checkpoint import SplitRecord
from ...models.errors import InputError
from ...models.parallel import World
from ..config import DataConfig
from .builtin import open_digits
from .decode.masks import MaskCoding
from .fields import LabelKind
from .held_out import held_out_names, is_held_out, with_held_out
from .sources.dataset import open_custom
from .sources.folder import index_folders, index_unlabelled
from .sources.index import Index
from .sources.table import index_lists
from .sources.masks import open_masks
from .sources.mosaics import open_mosaics
from .sources.parting import splits_of
from .sources.shards import open_shards
from .sources.small_sets import open_torchvision
from .sources.walking import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from .splits import Chosen, Splits, at_most

# Beside `custom`, which can give any kind. A source that is not named here has one class for each sample.
_SOURCES_WITH = {
    "tags": ("list", "shards", "fashion_mosaics"),
    "numbers": ("list", "shards", "fashion_mosaics"),
    "mask": ("masks", "shards", "fashion_mosaics"),
    "any": (),
}
_NEEDS = {"class": "one class", "tags": "tags", "numbers": "numbers", "mask": "a mask", "any": "a label of its own"}


def open_data(
    data: DataConfig,
    world: World,
    kind: LabelKind = "class",
    coding: MaskCoding | None = None,
    names: list[str] | None = None,
    settled: SplitRecord | None = None,
) -> Splits:
    """Without a ready split, `val_fraction` of the data is held out. `coding` and `names` are a trained model's.

    The splits follow what a run has `settled`, and not today's reading of its files.
    """
    _refuse_other_labels(data.source, kind)
    if data.source == "digits":
        splits = open_digits()
    elif data.source == "custom":
        splits = open_custom(data, kind)
    elif data.source == "shards":
        splits = open_shards(data, world, kind, coding, names or [])
    elif data.source == "fashion_mosaics":
        splits = open_mosaics(data, world, kind)
    elif data.source in ("folder", "video", "list", "masks"):
        if not all(value is None or isinstance(value, str | os.PathLike) for value in (data.train, data.val)):
            raise InputError("data.train and data.val should be paths here. For a Dataset, set data.source to custom.")
        splits = (
            open_masks(data, world, kind, coding)
            if data.source == "masks"
            else _from_files(data, world, kind, names or [], settled)
        )
    else:
        splits = open_torchvision(data, world)
    if settled is not None and settled.held_out is not None:
        splits = replace(with_held_out(splits, settled.held_out), held_out=settled.held_out)
    else:
        splits = replace(splits, held_out=held_out_names(splits))
    splits = _within_limits(replace(splits, is_held_out=is_held_out(splits)), data)
    if kind == "none":
        return replace(splits, classes=[])
    if data.classes and len(data.classes) != len(splits.classes):
        raise InputError(f"data.classes has {len(data.classes)} names, and {data.source} has {len(splits.classes)}")
    return replace(splits, classes=list(data.classes) or splits.classes)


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


def _from_files(
    data: DataConfig, world: World, kind: LabelKind, names: list[str], settled: SplitRecord | None
) -> Splits:
    suffixes = VIDEO_SUFFIXES if data.source == "video" else IMAGE_SUFFIXES

    def index() -> Index:
        if data.source == "list":
            return index_lists(data, kind, names)
        return (index_unlabelled if kind == "none" else index_folders)(data, suffixes, settled)

    groups_rows = settled is None or settled.groups_rows
    splits = splits_of(world.on_first_rank(index), data.val_fraction, world, data.source == "list" and groups_rows)
    return replace(splits, groups_rows=groups_rows)


def _within_limits(splits: Splits, data: DataConfig) -> Splits:
    train, val = at_most(splits.train, data.max_train_samples), at_most(splits.val, data.max_val_samples)
    origins, shards = list(splits.origins), splits.shards
    for place, (kept, whole, key) in enumerate([(train, splits.train, "train"), (val, splits.val, "val")]):
        if kept is not whole:
            chosen = f"a fixed sample out of {len(whole):,} (data.max_{key}_samples)"
            origins[place] = f"{chosen}, from {origins[place]}" if origins[place] else chosen
    if shards is not None and train is not splits.train and isinstance(train, Chosen):
        shards = shards[train.indices]
    return replace(splits, train=train, val=val, origins=(origins[0], origins[1]), shards=shards)
