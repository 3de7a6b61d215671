"""Opens the data that a config names, and answers the questions that depend on its source."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ...models.checkpoint import SplitRecord
from ...models.errors import InputError
from ...models.parallel import World
from ..config import Config, DataConfig
from ..registry import SOURCES
from .decode.masks import MaskCoding
from .fields import Fields
from .groups import refuse_possible_groups
from .sources import SCORED_NAMES, TEST_NAMES, VALIDATION_NAMES, Request, Source, source_for
from .splits import Named, Samples, Splits, at_most, unwrapped
from .unsettled import Unsettled, merged, with_choice
from .validation import choose_validation, derive_validation, restore_validation, without_training_images

# With "any", a test split is scored if there is no validation split. That is for weights that it cannot influence.
Scored = Literal["val", "test", "any"]


def open_data(
    data: DataConfig,
    world: World,
    fields: Fields,
    coding: MaskCoding | None = None,
    names: list[str] | None = None,
    settled: SplitRecord | None = None,
    scored: Scored = "val",
) -> Splits:
    """Returns the training samples and the `scored` ones, with these fields. All ranks call this.

    `coding` and `names` are a trained model's. The splits follow what a run has `settled`, even if its files would
    now be split otherwise.
    """
    source = source_for(data.source)
    _require_fields(source, fields)
    is_strict = settled is None or settled.is_strict
    val_names: tuple[str, ...] = VALIDATION_NAMES if is_strict and scored == "val" else SCORED_NAMES
    if settled is not None:
        data = with_choice(data, settled.reading)
    if scored == "test":
        data = data.model_copy(update={"val": data.test})
        val_names = TEST_NAMES
    request = Request(data, world, fields, coding, names or [], settled, val_names)
    try:
        found = _open_source(source, request)
        splits = _test_split(found, request) if scored == "test" else _with_validation(found, request)
    except Unsettled as doubt:
        raise doubt.keeping_columns(data) from None
    splits = _within_limits(splits, data)
    splits = replace(
        splits,
        shards=None if found.shards is None else found.shards[unwrapped(splits.train)[1]],
        group_columns={},
        groups_rows=settled is None or settled.groups_rows,
        is_strict=is_strict,
        reading=merged(settled.reading if settled else {}, found.reading),
    )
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
    set_keys = [f"data.{key}" for key in ("root", "train", "val", "test") if getattr(data, key) is not None]
    users_keys = [key for key in set_keys if key not in config.provenance.shipped]
    if users_keys and source_for(data.source).ignores_paths(config):
        raise InputError(
            f"{users_keys[0]} is set, and data.source is {data.source}, which would not train on those files. Set "
            "data.source to folder for a folder of classes, or to list, masks, video, shards or custom."
        )


def as_recorded(data: DataConfig, recorded: dict[str, Any]) -> DataConfig | None:
    """Returns `data` as a run read it, or None if it is other data. `recorded` is that run's `data` section."""
    if any(recorded.get(key) != getattr(data, key) for key in ("source", "val_fraction", "fold")):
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


def _open_source(source: Source, request: Request) -> Splits:
    """Opens the source. Among several readings, a run's record settles on the one that gives its fingerprint."""
    try:
        return source.open(request)
    except Unsettled as doubt:
        if request.settled is None:
            raise
        for choice in doubt.choices:
            data = with_choice(request.data, choice)
            with suppress(InputError):
                splits = _open_source(source, replace(request, data=data)) if data != request.data else None
                if splits is not None and splits.fingerprint == request.settled.fingerprint:
                    return replace(splits, reading=merged(choice, splits.reading))
        raise


def _with_validation(splits: Splits, request: Request) -> Splits:
    data = request.data
    record = request.settled
    has_names = isinstance(unwrapped(splits.train)[0], Named)
    if data.group not in (None, "none") and not has_names:
        raise InputError(f"data.group needs files, and data.source {data.source} has none. Split the data yourself.")
    if record is not None and record.val_files is not None:
        return restore_validation(splits, data, record, request.world)
    splits = replace(splits, val_fingerprint=splits.fingerprint)
    if record is not None and not record.is_strict:
        return derive_validation(splits, data, record, request.world)
    holds_out = splits.is_held_out and (data.val_fraction or data.fold)
    if holds_out and data.group is None and request.fields:
        refuse_possible_groups(splits)
    return choose_validation(splits, data, request.world)


def _test_split(splits: Splits, request: Request) -> Splits:
    """Returns the splits whose `val` is the test data, without the images that the run has seen."""
    if splits.is_held_out or not source_for(request.data.source).has_split_paths:
        raise InputError(f"{splits.origins[0] or request.data.source} has no test split beside it. See data.test.")
    record = request.settled
    # A run that is not strict may have validated on this very split.
    seen = record.val_files if record is not None and record.is_strict else None
    return without_training_images(splits, request.data, request.world, seen)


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
    return replace(splits, train=train, val=val, origins=(train_origin, val_origin))


def _limited(samples: Samples, origin: str, limit: int | None, key: str) -> tuple[Samples, str]:
    """Returns at most `limit` of the samples, and where those are from."""
    kept = at_most(samples, limit)
    if kept is samples:
        return samples, origin
    choice = f"a fixed sample out of {len(samples):,} (data.{key})"
    return kept, f"{choice}, from {origin}" if origin else choice
