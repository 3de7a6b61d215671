"""Opens the data that a config names, and answers the questions that depend on its source."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...models.checkpoint import SplitRecord
from ...models.errors import InputError
from ...models.parallel import World
from ..config import Config, DataConfig
from ..registry import SOURCES
from .decode.masks import MaskCoding
from .fields import Fields
from .held_out import held_out_names, is_held_out, with_held_out
from .sources import Request, Source, source_for
from .splits import Samples, Splits, Subset, at_most


def open_data(
    data: DataConfig,
    world: World,
    fields: Fields,
    coding: MaskCoding | None = None,
    names: list[str] | None = None,
    settled: SplitRecord | None = None,
) -> Splits:
    """Returns the training and validation samples, with these fields. All ranks call this.

    `coding` and `names` are a trained model's. The splits follow what a run has `settled`, even if its files would
    now be split otherwise.
    """
    source = source_for(data.source)
    _require_fields(source, fields)
    splits = source.open(Request(data, world, fields, coding, names or [], settled))
    if settled is not None:
        splits = replace(splits, groups_rows=settled.groups_rows)
    if settled is not None and settled.held_out is not None:
        splits = replace(with_held_out(splits, settled.held_out), held_out=settled.held_out)
    else:
        splits = replace(splits, held_out=held_out_names(splits))
    splits = replace(splits, is_held_out=is_held_out(splits))
    splits = _within_limits(splits, data)
    if not any(field.has_names or field.name == "any" for field in fields):
        return replace(splits, classes=[])
    if data.classes and len(data.classes) != len(splits.classes):
        raise InputError(f"data.classes has {len(data.classes)} names, and {data.source} has {len(splits.classes)}")
    return replace(splits, classes=list(data.classes) or splits.classes)


def unused_data_keys(data: DataConfig) -> dict[str, str]:
    """Returns the dotted keys that have no effect with this source, each with the reason."""
    return source_for(data.source).unused_keys()


def refuse_unread_root(config: Config) -> None:
    """Raises InputError if the user names files beside a source that would not read them."""
    data = config.data
    set_keys = [f"data.{key}" for key in ("root", "train", "val") if getattr(data, key) is not None]
    users_keys = [key for key in set_keys if key not in config.provenance.shipped]
    if users_keys and source_for(data.source).ignores_paths(config):
        raise InputError(
            f"{users_keys[0]} is set, and data.source is {data.source}, which would not train on those files. Set "
            "data.source to folder for a folder of classes, or to list, masks, video, shards or custom."
        )


def as_recorded(data: DataConfig, recorded: dict[str, Any]) -> DataConfig | None:
    """Returns `data` as a run read it, or None if it is other data. `recorded` is that run's `data` section."""
    if recorded["source"] != data.source or recorded["val_fraction"] != data.val_fraction:
        return None
    return source_for(data.source).as_recorded(data, recorded)


def data_at(path: str, fields: Fields, is_video: bool) -> dict[str, Any]:
    """Returns the data keys that open a file, a folder or a pattern of shards."""
    keys = {"root": path, "train": None, "val": None}
    for name in SOURCES:
        own_keys = source_for(name).keys_for(path)
        if own_keys is not None:
            return {"source": name, **keys, **own_keys}
    if Path(path).is_file():
        return {"source": "list", **keys}
    if fields.main.is_dense:
        return {"source": "masks", **keys}
    return {"source": "video" if is_video else "folder", **keys}


def _require_fields(source: Source, fields: Fields) -> None:
    for field in fields:
        if source.has(field):
            continue
        if field.is_one_of_names and "mask" in source.fields:
            raise InputError(
                f"data.source {source.name} does not have one class for each image. Set task.name, as to segmentation."
            )
        others = [name for name in SOURCES if source_for(name).has(field)]
        raise InputError(
            f"this task needs {field.description} for each image, which {source.name} lacks. Set data.source to "
            f"{' or '.join(others)}."
        )


def _within_limits(splits: Splits, data: DataConfig) -> Splits:
    """Applies data.max_train_samples and data.max_val_samples."""
    train, train_origin = _limited(splits.train, splits.origins[0], data.max_train_samples, "max_train_samples")
    val, val_origin = _limited(splits.val, splits.origins[1], data.max_val_samples, "max_val_samples")
    shards = splits.shards
    if shards is not None and train is not splits.train:
        assert isinstance(train, Subset)
        shards = shards[train.indices]
    return replace(splits, train=train, val=val, origins=(train_origin, val_origin), shards=shards)


def _limited(samples: Samples, origin: str, limit: int | None, key: str) -> tuple[Samples, str]:
    """Returns at most `limit` of the samples, and where those are from."""
    kept = at_most(samples, limit)
    if kept is samples:
        return samples, origin
    choice = f"a fixed sample out of {len(samples):,} (data.{key})"
    return kept, f"{choice}, from {origin}" if origin else choice
