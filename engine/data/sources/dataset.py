"""The source `custom`: a user's own Dataset, of tuples, bare images or dicts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ....models.errors import InputError, some_of
from ....models.parallel import host_generators_restored
from ...config import DataConfig
from ..decode.number_masks import as_numbers
from ..fields import Field
from ..splits import Sample, Samples, Splits, number_names
from .dict_rows import DictRows, open_dict_rows
from .source import Request, Source


class UserDataset(Source):
    has_split_paths = True
    has_columns = True
    wraps_dataset = True

    def has(self, field: Field) -> bool:
        return True

    def open(self, request: Request) -> Splits:
        data = request.data
        main = request.fields.main
        _require_dataset("train", data.train)
        if data.val is not None:
            _require_dataset("val", data.val)
        names = data.classes or [str(name) for name in getattr(data.train, "classes", [])]
        notes = []
        with host_generators_restored():
            train = _as_samples(data.train, request, names)
            if isinstance(train, DictRows):
                names = train.names
                notes = [train.note()]
            val = None if data.val is None else _as_samples(data.val, request, names)
            if not names and main.name == "numbers" and len(train):
                names = number_names(np.asarray(train[0][main.key]).size)
            if not names and main.name == "pixel_numbers" and len(train):
                names = number_names(len(as_numbers(train[0][main.key], 0)))
        if not names and main.has_names:
            raise InputError("the Dataset has no `classes`: list their names in data.classes")
        splits = request.split(train, val, names, ("data.train", "data.val"))
        # Runs record no fingerprint for a Dataset, and know it again by its length and its probes.
        return replace(splits, fingerprint="", notes=notes)

    def unused_keys(self) -> dict[str, str]:
        reason = "a Dataset's masks should hold the classes' indices, and 255 where a pixel is ignored"
        reasons = dict.fromkeys(("data.mask_values", "data.ignore_value"), f"{reason}; or numbers, and NaN")
        return super().unused_keys() | reasons

    def as_recorded(self, data: DataConfig, recorded: dict[str, Any]) -> None:
        """Returns None, since a run records only a Dataset's type."""


@dataclass(frozen=True)
class TupleRows:
    """A Dataset that gives an image and then a value for each key. Without keys, it may give the image alone."""

    rows: Any
    keys: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row = self.rows[index]
        parts = row if isinstance(row, tuple | list) and row else [row]
        if not self.keys:
            # No task reads the other parts, but a run's probes include them.
            return {"image": parts[0]} | {f"unused_{place}": part for place, part in enumerate(parts[1:])}
        if len(parts) != 1 + len(self.keys):
            expected = "label" if len(self.keys) == 1 else ", ".join(self.keys)
            raise InputError(f"a Dataset should give (image, {expected}) or a dict, and sample {index} is neither")
        return dict(zip(["image", *self.keys], parts, strict=True))


def _as_samples(dataset: Any, request: Request, names: list[str]) -> Samples:
    if len(dataset) and isinstance(dataset[0], Mapping):
        return open_dict_rows(dataset, request, names)
    return TupleRows(dataset, [field.key for field in request.fields])


def _require_dataset(split: str, dataset: Any) -> None:
    if isinstance(dataset, Mapping) and 0 not in dataset:
        splits = some_of([repr(key) for key in dataset])
        raise InputError(f"data.{split} is a dict of {splits}. Give one of its Datasets.")
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexable or isinstance(dataset, str | IterableDataset):
        raise InputError(
            f"data.source custom needs data.{split} to be a Dataset with a length, from the Python config that "
            "--config names"
        )
