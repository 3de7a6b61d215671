"""Sequences of samples, and how they are split into training and validation data."""

import hashlib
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
    """A map-style dataset of dicts."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample:
        """Returns a sample. Its image is a file, a PIL image, an array, or a tensor that is ready for the model."""


@dataclass(frozen=True)
class Splits:
    """The opened data."""

    train: Samples
    val: Samples
    classes: list[str]  # or the names of the tags or numbers
    preprocessing: Preprocessing | None = None  # if the data set has a customary one
    fingerprint: str = ""  # changes when the list of files or their labels do
    notes: list[str] = field(default_factory=list)  # tell the user how the files were understood
    coding: MaskCoding | None = None
    origins: tuple[str, str] = ("", "")  # where the training and validation samples are from
    shards: np.ndarray | None = None  # [training samples]: the shard that holds each
    is_held_out: bool = False  # whether `val` was split off from the training data
    # A run stores these three in its `SplitRecord`, which explains them.
    folders: list[str] | None = None
    groups_rows: bool = True
    held_out: str | None = None


class Labelled:
    """Samples whose labels are known without reading them."""

    labels: np.ndarray


class Named:
    """Samples that have lasting names, by which a run records the ones that it held out."""

    def name(self, index: int) -> str:
        """Returns a sample's name, such as its file's path below the data's root."""
        raise NotImplementedError


class Column(Protocol):
    """One more field of `Files`, with a value for each file."""

    def __getitem__(self, index: int, /) -> Any: ...

    def identity(self) -> bytes:
        """Returns what the data's fingerprint takes in of these values."""


@dataclass(frozen=True)
class Files(Labelled, Named):
    """Image files with their labels.

    The paths are one block of bytes, since a million Python strings would be copied into every loader worker.
    """

    root: Path
    names: bytes
    ends: np.ndarray  # [files]: where each name ends
    labels: np.ndarray  # [files] of classes, or [files, tags or numbers]
    key: str = field(default="label", kw_only=True)  # of the label in a sample
    columns: dict[str, Column] = field(default_factory=dict, kw_only=True)  # further fields, by key

    @classmethod
    def of(cls, root: Path, entries: Iterable[tuple[str, int]]) -> "Files":
        """Packs pairs of a path below `root` and a class's index."""
        names = bytearray()
        ends = array("q")
        labels = array("i")
        for name, label in entries:
            names += name.encode(errors="surrogateescape")
            ends.append(len(names))
            labels.append(label)
        return cls(root, bytes(names), np.array(ends, dtype=np.int64), np.array(labels, dtype=np.int32))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> Sample:
        sample = {"image": self.path(index), self.key: self.labels[index]}
        for key, column in self.columns.items():
            sample[key] = column[index]
        return sample

    def path(self, index: int) -> Any:
        """Returns the file, in a form that the decoders open."""
        return self.root / self.name(index)

    def name(self, index: int) -> str:
        start = self.ends[index - 1] if index else 0
        return self.names[start : self.ends[index]].decode(errors="surrogateescape")


@dataclass(frozen=True)
class ImageArray(Labelled):
    """Images in memory, each with a class."""

    images: np.ndarray  # bytes, [samples, height, width] or [samples, height, width, 3]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return {"image": Image.fromarray(self.images[index]), "label": int(self.labels[index])}


@dataclass(frozen=True)
class Subset:
    """The samples at some indices."""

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


def original_indices(samples: Samples) -> np.ndarray:
    """Returns each sample's index before any subsets were taken."""
    if isinstance(samples, Subset):
        return original_indices(samples.samples)[samples.indices]
    return np.arange(len(samples))


def known_labels(samples: Samples) -> np.ndarray | None:
    """Returns all labels, or None if the samples would have to be read for them."""
    if isinstance(samples, Subset):
        labels = known_labels(samples.samples)
        return None if labels is None else labels[samples.indices]
    return samples.labels if isinstance(samples, Labelled) else None


def train_val_split(
    train: Samples, val: Samples | None, classes: list[str], fraction: float, origins: Sequence[str]
) -> Splits:
    """Returns the splits with their fingerprint. Without `val`, holds out that fraction of `train`.

    `origins` tell the user where `train` and `val` are from. The hold-out is by class if the samples are `Labelled`.
    """
    fingerprint = digest(_identity(samples) for samples in (train, val) if samples is not None)
    if val is not None:
        return Splits(train, val, classes, fingerprint=fingerprint, origins=(origins[0], origins[-1]))
    labels = known_labels(train)
    if labels is None:
        labels = np.zeros(len(train))
    kept, held = hold_out(train, labels, fraction)
    held_origin = f"{100 * fraction:g}% held out of {origins[0]} (data.val_fraction)"
    return Splits(kept, held, classes, fingerprint=fingerprint, origins=(origins[0], held_origin))


def hold_out(samples: Samples, labels: np.ndarray, fraction: float) -> tuple[Subset, Subset]:
    """Returns the samples to train on, and that fraction of each class. The choice does not depend on the seed."""
    if labels.ndim > 1:  # tags and numbers make no classes
        labels = np.zeros(len(labels))
    shuffled = generator_for("hold out").permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    class_starts = np.flatnonzero(np.diff(labels[by_class])) + 1
    is_held = np.zeros(len(labels), dtype=bool)
    if fraction:
        for members in np.split(by_class, class_starts):
            count = max(1, round(fraction * len(members)))
            count = min(count, len(members) - 1)  # each class keeps a training sample
            is_held[members[:count]] = True
    return split_by(samples, is_held)


def split_by(samples: Samples, is_held: np.ndarray) -> tuple[Subset, Subset]:
    """Returns the samples that are not held out, and those that are."""
    return Subset(samples, np.flatnonzero(~is_held)), Subset(samples, np.flatnonzero(is_held))


def at_most(samples: Samples, limit: int | None) -> Samples:
    """Returns up to `limit` of the samples, in their order. The choice does not depend on the seed."""
    if limit is None or limit >= len(samples):
        return samples
    return Subset(samples, np.sort(generator_for("subset").permutation(len(samples))[:limit]))


def digest(parts: Iterable[bytes]) -> str:
    """Returns a fingerprint of these bytes."""
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return checksum.hexdigest()[:16]


def _identity(samples: Samples) -> bytes:
    """Returns all that is known of the samples without reading them. Runs store a digest of it."""
    if isinstance(samples, Files):
        columns = b"".join(column.identity() for column in samples.columns.values())
        return samples.names + samples.labels.tobytes() + columns
    words = [str(len(samples))]
    if isinstance(samples, Named):
        words += [samples.name(index) for index in range(len(samples))]
    labels = known_labels(samples)
    return "\0".join(words).encode(errors="surrogateescape") + (b"" if labels is None else labels.tobytes())


def number_names(count: int) -> list[str]:
    """Returns names for numbers that come without any."""
    return ["value"] if count == 1 else [f"value_{number}" for number in range(1, count + 1)]


def class_list(found: Iterable[str], given: Sequence[str]) -> list[str]:
    """Returns the classes of all splits: the user's, or else the names found, with 2 before 10."""
    if len(set(given)) < len(given):
        raise InputError("data.classes names a class twice")
    return list(given) or sorted(set(found), key=_natural_key)


def _natural_key(name: str) -> tuple[list[int | str], str]:
    """Returns a key that compares digits as numbers. Unlike timm's, it keeps the case, and runs rely on its order."""
    parts = re.split(r"(\d+)", name)  # text and digits in turn
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
