"""What a source of data is. A new one subclasses `Source`, and gets a line in `registry.SOURCES`."""

import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ....models.checkpoint import SplitRecord
from ....models.errors import InputError, some_of
from ....models.parallel import World
from ...config import Config, DataConfig
from ...registry import SOURCES
from ..decode.masks import MaskCoding
from ..fields import FIELDS, Field, Fields
from ..splits import Samples, Splits, found_splits
from ..unsettled import Unsettled
from .split_names import VALIDATION_NAMES

T = TypeVar("T")
TEXT_COLUMNS = ("caption", "text", "txt")  # the names under which text is found without data.columns.label


@dataclass(frozen=True)
class Request:
    """What a source is asked to open."""

    data: DataConfig
    world: World
    fields: Fields  # that each sample needs beside its image
    coding: MaskCoding | None  # how a trained model's masks were read
    names: list[str]  # a trained model's classes, tags or numbers; empty for a new run
    settled: SplitRecord | None  # what a run recorded about its splits
    val_names: tuple[str, ...] = VALIDATION_NAMES  # the earliest of these splits that the data has is scored

    @property
    def root(self) -> Path:
        """data.root, or else the current folder."""
        return Path(self.data.root or ".").expanduser()

    def split(self, train: Samples, val: Samples | None, classes: list[str], origins: Sequence[str] = ()) -> Splits:
        """Returns what `Source.open` should. Without `val`, a part of `train` will be held out.

        `origins` tell the user where `train` and `val` are from.
        """
        return found_splits(train, val, classes, origins or [str(self.root)])

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 for as long as it takes, and returns its result on every rank."""

        def result_or_doubt() -> T | Unsettled:
            try:
                return work()
            except Unsettled as doubt:  # of any other error, only the message is sent
                return doubt

        result = self.world.on_first_rank_without_limit(result_or_doubt)
        if isinstance(result, Unsettled):
            raise result
        return result

    def find(self, name: str) -> Field | None:
        """Returns the requested field of that name, if there is one."""
        return next((field for field in self.fields if field.name == name), None)

    def column_of(self, field: Field) -> str | None:
        """Returns the one name that data.columns.label gives for a field, if it gives any."""
        columns = self.columns_of(field)
        if len(columns) > 1:
            raise InputError(f"data.columns.label names several columns, and {field.description} comes from one")
        return columns[0] if columns else None

    def columns_of(self, field: Field) -> list[str]:
        """Returns the names that data.columns.label gives for one of the fields, if it gives any."""
        columns = self.data.columns.label
        nameable = [one for one in self.fields if one.name in FIELDS] or list(self.fields)
        if not columns or field not in nameable:
            return []
        if len(nameable) == 1:
            return columns
        if len(columns) != len(nameable):
            needs = " and ".join(one.description for one in nameable)
            raise InputError(
                f"this task needs {needs}, so data.columns.label should have {len(nameable)} names, in that order. "
                f"It has {some_of(columns)}."
            )
        return [columns[nameable.index(field)]]

    def require_paths(self) -> None:
        """Raises InputError if data.train or data.val is set to anything but a path."""
        for value in (self.data.train, self.data.val):
            if value is not None and not isinstance(value, str | os.PathLike):
                raise InputError(
                    "data.train and data.val should be paths here. For a Dataset, set data.source to custom."
                )


class Source:
    """One value of data.source. A subclass sets `fields` and writes `open`, and the rest has defaults."""

    fields: tuple[str, ...] = ("class",)  # the names, in fields.FIELDS, of what it can give beside images
    class_count: int | None = None  # if it is known without opening the data
    is_video = False  # whether its samples need a video model
    has_split_paths = False  # whether it reads data.train, data.val and data.test
    patterns: tuple[str, ...] = ()  # which of data.images, data.masks and data.ids it reads
    has_mask_files = False  # whether it gives `MaskedImages`
    has_columns = False  # whether it reads data.columns, data.tag_separator and data.tag_values
    may_have_deep_pixels = True  # False spares the survey of its pixel values
    wraps_dataset = False  # whether its samples come from the user's code, which may decode and transform them

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self, request: Request) -> Splits:
        """Returns the samples, usually through `request.split`. All ranks call this.

        Each sample is a dict of `image` and the requested fields, by `Field.key`. The samples must be picklable.
        """
        raise NotImplementedError

    def has(self, field: Field) -> bool:
        """Returns whether the source can give this field."""
        return field.name in self.fields

    def check(self, splits: Splits, data: DataConfig, fields: Fields) -> None:
        """Raises InputError if what was opened for a new run cannot be what the user meant."""

    def unused_keys(self) -> dict[str, str]:
        """Returns the config keys that have no effect with this source, each with the reason."""
        reasons: dict[str, str] = {}
        if not self.has_split_paths:
            keys = ("data.train", "data.val", "data.test")
            reasons |= dict.fromkeys(keys, f"data.source {self.name} does not read it")
        if not self.has_columns:
            keys = ("data.columns", "data.tag_separator", "data.tag_values")
            reasons |= dict.fromkeys(keys, f"data.source {self.name} has no columns")
        if not self.has_mask_files:
            reasons["data.rare_class_windows"] = f"data.source {self.name} has no files of masks"
        for key in ("images", "masks", "ids"):
            if key not in self.patterns:
                reasons[f"data.{key}"] = f"data.source {self.name} does not read it"
        return reasons

    def ignores_paths(self, config: Config) -> bool:
        """Returns whether the files in data.root, data.train and data.val would go unread."""
        return False

    def as_recorded(self, data: DataConfig, recorded: dict[str, Any]) -> DataConfig | None:
        """Returns `data` as a run read it, or None if the run recorded other data of this source.

        The paths may have moved, but their last parts must be the same.
        """
        for key in ("root", "train", "val"):
            earlier = str(recorded[key])
            has_variable = "${" in earlier
            if not has_variable and Path(earlier).name != Path(str(getattr(data, key))).name:
                return None
        return data

    def keys_for(self, path: str) -> dict[str, Any] | None:
        """Returns the data keys that open `path` if it is in a format that only this source reads, else None."""
        return None


def source_for(name: str) -> Source:
    """Returns the source that data.source names."""
    return pkgutil.resolve_name(SOURCES[name])(name)
