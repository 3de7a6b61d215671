"""Sequences of samples, and the pair of them that is trained and validated on."""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from PIL import Image

from ...models.errors import InputError
from ...models.parallel import generator_for
from ...models.preprocessing import Preprocessing
from .decode.files import File, InMemory, as_file
from .decode.masks import MaskCoding

Sample = dict[str, Any]  # an `image`, and fields by their keys: see fields.py
Coded = tuple[np.ndarray, list[str]]  # a column: for each row an index into the distinct values, and those values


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
    is_held_out: bool = False  # whether `val` is split off from the training data. A source leaves that to `open_data`
    group_columns: dict[str, np.ndarray] = field(default_factory=dict)  # that might mark groups: each sample's value
    # A run stores the rest in its `SplitRecord`, which explains them.
    folders: list[str] | None = None
    groups_rows: bool = True
    is_strict: bool = True
    reading: dict[str, Any] = field(default_factory=dict)
    val_files: str | None = None
    val_fingerprint: str = ""
    val_groups: str = ""
    shares_images: bool = False


class Labelled:
    """Samples whose labels are known without reading them."""

    labels: np.ndarray


class Named:
    """Samples that have lasting names. By those and by their bytes, a run records the ones that it validates on."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Sample:
        raise NotImplementedError

    def name(self, index: int) -> str:
        """Returns a sample's name, such as its file's path below the data's root."""
        raise NotImplementedError

    def identifier(self, index: int) -> str:
        """Returns a name that no other file of the split has."""
        return self.name(index)

    def file(self, index: int) -> File:
        """Returns the bytes by which a sample's image is known: its file, or else its pixels."""
        image = as_file(self[index]["image"])
        return image if isinstance(image, File) else InMemory(np.asarray(image).tobytes())

    def first_rows(self) -> np.ndarray:
        """Returns, for each sample, the first sample that has the same file."""
        return np.arange(len(self))

    def known_sizes(self) -> np.ndarray | None:
        """Returns each file's size, if the source has found it out anyway."""
        return None

    def known_groups(self) -> Coded | None:
        """Returns the column that data.group names, if it names one."""
        return None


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
    firsts: np.ndarray | None = field(default=None, kw_only=True)  # these three are what `Named` asks for
    sizes: np.ndarray | None = field(default=None, kw_only=True)
    groups: Coded | None = field(default=None, kw_only=True)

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

    def name_array(self) -> pa.Array:
        """Returns all names as Arrow's binary values, without a copy."""
        offsets = pa.py_buffer(np.concatenate([[0], self.ends]).astype(np.int64))
        return pa.Array.from_buffers(pa.large_binary(), len(self), [None, offsets, pa.py_buffer(self.names)])

    def file(self, index: int) -> File:
        return self.path(index)

    def first_rows(self) -> np.ndarray:
        return super().first_rows() if self.firsts is None else self.firsts

    def known_sizes(self) -> np.ndarray | None:
        return self.sizes

    def known_groups(self) -> Coded | None:
        return self.groups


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
class Joined:
    """Two sequences of samples, one after the other."""

    first: Samples
    second: Samples

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, index: int) -> Sample:
        return self.first[index] if index < len(self.first) else self.second[index - len(self.first)]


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


def unwrapped(samples: Samples) -> tuple[Samples, np.ndarray]:
    """Returns the samples from which any subsets were taken, and each sample's index among those."""
    if isinstance(samples, Subset):
        whole, indices = unwrapped(samples.samples)
        return whole, indices[samples.indices]
    return samples, np.arange(len(samples))


def where(samples: Samples, is_kept: np.ndarray) -> Samples:
    """Returns the samples for which `is_kept` is true."""
    return samples if is_kept.all() else Subset(samples, np.flatnonzero(is_kept))


def known_labels(samples: Samples) -> np.ndarray | None:
    """Returns all labels, or None if the samples would have to be read for them."""
    if isinstance(samples, Subset):
        labels = known_labels(samples.samples)
        return None if labels is None else labels[samples.indices]
    return samples.labels if isinstance(samples, Labelled) else None


def found_splits(train: Samples, val: Samples | None, classes: list[str], origins: Sequence[str]) -> Splits:
    """Returns what a source found, with its fingerprint. `origins` tell the user where `train` and `val` are from."""
    fingerprint = digest(_identity(samples) for samples in (train, val) if samples is not None)
    splits = Splits(train, train, classes, fingerprint=fingerprint, origins=(origins[0], origins[-1]))
    if val is None:
        return replace(splits, val=Subset(train, np.arange(0)), is_held_out=True)
    return replace(splits, val=val)


def is_held(labels: np.ndarray, fraction: float, fold: tuple[int, int] | None = None) -> np.ndarray:
    """Returns which samples are held out: a fraction of each class, or else one `fold` out of so many.

    The choice does not depend on the seed.
    """
    if labels.ndim > 1:  # tags and numbers make no classes
        labels = np.zeros(len(labels))
    shuffled = generator_for("hold out").permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    if fold is not None:
        number, count = fold
        held[by_class[number::count]] = True
    elif fraction:
        class_starts = np.flatnonzero(np.diff(labels[by_class])) + 1
        for members in np.split(by_class, class_starts):
            count = max(1, round(fraction * len(members)))
            count = min(count, len(members) - 1)  # each class keeps a training sample
            held[members[:count]] = True
    return held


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
    if isinstance(samples, Subset) and isinstance(samples.samples, Files):
        return _identity(samples.samples) + samples.indices.tobytes()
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
