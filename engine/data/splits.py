"""What every source of data provides."""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from ...models.errors import InputError
from ...models.parallel import generator_for
from ...models.preprocessing import Preprocessing
from .decode.masks import MaskCoding

Sample = dict[str, Any]  # an `image`, and fields by their keys: see fields.py


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample:
        """Returns a sample. Its image is a file, a PIL image, an array, or a tensor that is ready for the model."""


@dataclass(frozen=True)
class Splits:
    train: Samples
    val: Samples
    classes: list[str]
    preprocessing: Preprocessing | None = None
    fingerprint: str = ""  # changes when the list of files does
    notes: list[str] = field(default_factory=list)  # how the files were understood
    coding: MaskCoding | None = None
    origins: tuple[str, str] = ("", "")  # where the training and validation samples are from
    shards: np.ndarray | None = None  # the one that holds each training sample
    is_held_out: bool = False  # whether `val` was split off from the training data
    # As in `SplitRecord`.
    folders: list[str] | None = None
    groups_rows: bool = True
    held_out: str | None = None


@dataclass(frozen=True)
class Chosen:
    samples: Samples
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[int(self.indices[index])]


@dataclass(frozen=True)
class Relabelled:
    """Samples with the value of one key changed."""

    samples: Samples
    key: str
    change: Callable[[Any, int], Any]  # takes the value and its sample's index

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        sample = self.samples[index]
        if self.key not in sample:
            return sample  # `Fields.checked` refuses it
        return sample | {self.key: self.change(sample[self.key], index)}


class Labelled:
    """Samples whose labels are known without reading them."""

    labels: np.ndarray


class Named:
    """Samples that are files."""

    def name(self, index: int) -> str:
        """Returns the file's path below the data's root."""
        raise NotImplementedError


def places_of(samples: Samples) -> np.ndarray:
    """Each one's index in the whole, of which it may have been chosen."""
    return places_of(samples.samples)[samples.indices] if isinstance(samples, Chosen) else np.arange(len(samples))


def known_labels(samples: Samples) -> np.ndarray | None:
    if isinstance(samples, Chosen):
        labels = known_labels(samples.samples)
        return None if labels is None else labels[samples.indices]
    return samples.labels if isinstance(samples, Labelled) else None


@dataclass(frozen=True)
class Files(Labelled, Named):
    """Paths as one block of bytes. A million Python strings would be copied into every loader worker."""

    root: Path
    names: bytes
    ends: np.ndarray
    labels: np.ndarray  # [files] of classes, or [files, tags or numbers]
    key: str = field(default="label", kw_only=True)  # of the label in a sample

    @classmethod
    def of(cls, root: Path, entries: Iterable[tuple[str, int]]) -> "Files":
        names, ends, labels = bytearray(), array("q"), array("i")
        for name, label in entries:
            names += name.encode(errors="surrogateescape")
            ends.append(len(names))
            labels.append(label)
        return cls(root, bytes(names), np.array(ends, dtype=np.int64), np.array(labels, dtype=np.int32))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> Sample:
        return {"image": self.path(index), self.key: self.labels[index]}

    def path(self, index: int) -> Any:
        """Returns the file, in a form that the decoders open."""
        return self.root / self.name(index)

    def name(self, index: int) -> str:
        return self.names[self.ends[index - 1] if index else 0 : self.ends[index]].decode(errors="surrogateescape")


@dataclass(frozen=True)
class ImageArray(Labelled):
    """Images in memory, each with a class."""

    images: np.ndarray  # bytes, [samples, height, width] or [samples, height, width, 3]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return {"image": Image.fromarray(self.images[index]), "label": int(self.labels[index])}


def hold_out(samples: Samples, labels: np.ndarray, fraction: float) -> tuple[Chosen, Chosen]:
    """Splits off that fraction of each class. The choice does not depend on the run's seed."""
    if labels.ndim > 1:  # tags and numbers make no classes
        labels = np.zeros(len(labels))
    shuffled = generator_for("hold out").permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    is_held = np.zeros(len(labels), dtype=bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        count = min(max(1, round(fraction * len(members))), len(members) - 1) if fraction else 0
        is_held[members[:count]] = True
    return Chosen(samples, np.flatnonzero(~is_held)), Chosen(samples, np.flatnonzero(is_held))


def held_out_of(origin: str, fraction: float) -> tuple[str, str]:
    """The origins of what `hold_out` gives."""
    return origin, f"{100 * fraction:g}% held out of {origin} (data.val_fraction)"


def at_most(samples: Samples, limit: int | None) -> Samples:
    if limit is None or limit >= len(samples):
        return samples
    return Chosen(samples, np.sort(generator_for("subset").permutation(len(samples))[:limit]))


def number_names(count: int) -> list[str]:
    """For numbers that come without names."""
    return ["value"] if count == 1 else [f"value_{number}" for number in range(1, count + 1)]


def class_list(found: Iterable[str], given: Sequence[str]) -> list[str]:
    """One list for all splits: the user's, or else the names found, with 2 before 10."""
    if len(set(given)) < len(given):
        raise InputError("data.classes names a class twice")

    def natural(name: str) -> tuple[list[int | str], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name

    return list(given) or sorted(set(found), key=natural)
