"""The named fields that a sample can have beside its image, and what the engine needs to know of each.

A sample is a dict. A source fills in the fields that a Task names in `labels`, and the rest of the engine asks the
`Field` how to check, summarise or show a value. A new kind of label is one subclass here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from ...models.errors import InputError, some_of
from ...models.parallel import World, generator_for, host_generators_restored, reseed_host
from .decode.files import DamagedSample
from .decode.mask_files import IGNORED
from .decode.masks import MaskCoding, as_mask
from .decode.number_masks import as_numbers, mean_and_std, moments_of
from .splits import Sample, Samples, known_labels

Line = tuple[str, str]  # of a summary: a title, and its text
_TEXT_LENGTH = 60  # of a wrong value in a message


class Field:
    """A field that the engine passes on as the data has it."""

    has_names = False  # whether its values refer to a list of classes, tags or numbers
    has_head_rows = False  # whether a linear head has one row for each of those names
    is_one_of_names = False  # whether a value is exactly one of the names, as in classification
    has_units = False  # whether a head that was trained on other data is no start for it
    is_dense = False  # whether it has a value for each pixel
    outputs = "outputs"  # what a summary calls its names
    most_read: int | None = None  # samples that are read for statistics, where each costs a decoding

    def __init__(self, name: str, key: str | None = None, description: str | None = None) -> None:
        self.name = name  # in `Task.labels` and in a source's `fields`
        self.key = key or name  # in a sample
        self.description = description or f"a field '{name}'"  # completes "this task needs ... for each image"

    def checked(self, value: Any, names: list[str], index: int) -> Any:
        """Returns the value of sample `index` in the form that a Task gets, or raises InputError."""
        return value

    def blank(self, names: list[str], image_shape: tuple[int, ...]) -> Any:
        """Returns a harmless value for a damaged sample, or None if only the data knows the form."""
        return None

    def statistic(self, value: Any, names: list[str]) -> np.ndarray:
        """Returns a checked value as its row of `Setup.training_labels`."""
        return np.asarray(value)

    def summary(self, labels: np.ndarray, names: list[str], most: int) -> list[Line]:
        """Returns lines that describe the training labels, with up to `most` names."""
        return []

    def caption(self, value: Any, names: list[str]) -> str:
        """Returns a checked value as text, for the preview sheet."""
        return str(value)

    def reordered(self, value: Any, rows: list[int], count: int) -> Any:
        """Returns a checked value for a model with `count` names, of which the data's are number `rows`."""
        raise NotImplementedError

    def absent_note(self, absent: str) -> str | None:
        """Returns what to say if the data lacks some of a model's names, or raises if it cannot be scored then."""
        return None

    def default_coding(self, names: list[str]) -> MaskCoding | None:
        """Returns how mask files are read and written for a model that was not trained on any."""
        return None


class _Class(Field):
    """The index of one class."""

    has_names = True
    has_head_rows = True
    is_one_of_names = True
    outputs = "classes"

    def checked(self, value: Any, names: list[str], index: int) -> Tensor:
        if not hasattr(value, "__index__") or np.asarray(value).size != 1 or not 0 <= value < len(names):
            raise InputError(f"sample {index} has the label {value!r}, which is not from 0 to {len(names) - 1}")
        return torch.tensor(int(value))

    def blank(self, names: list[str], image_shape: tuple[int, ...]) -> Tensor:
        return torch.tensor(0)

    def summary(self, labels: np.ndarray, names: list[str], most: int) -> list[Line]:
        counts = np.bincount(labels, minlength=len(names))
        lines = [("classes", _counted(names, counts, most))]
        empty = [name for name, count in zip(names, counts, strict=True) if not count]
        if empty:
            lines.append(("", f"without training samples: {some_of(empty)}"))
        return lines

    def caption(self, value: Tensor, names: list[str]) -> str:
        return names[value]

    def reordered(self, value: Tensor, rows: list[int], count: int) -> int:
        return rows[value]


class _Vector(Field):
    """One number for each name."""

    has_names = True
    has_head_rows = True

    def reordered(self, value: Tensor, rows: list[int], count: int) -> np.ndarray:
        values = np.zeros(count)
        values[rows] = value.numpy()
        return values


class _Tags(_Vector):
    """A 0 or 1 for each tag, or NaN where it is unknown."""

    def checked(self, value: Any, names: list[str], index: int) -> Tensor:
        if isinstance(value, list | tuple | set) and all(isinstance(tag, str) and tag in names for tag in value):
            value = [name in value for name in names]
        flags = _as_numbers(value)
        if flags is None or len(flags) != len(names) or ((flags < 0) | (flags > 1)).any():
            wanted = f"a 0 or 1 for each of the {len(names)} tags, or a list of their names"
            raise InputError(f"sample {index} has the label {value!r}, and should have {wanted}")
        return flags.float()

    def blank(self, names: list[str], image_shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(len(names))

    def summary(self, labels: np.ndarray, names: list[str], most: int) -> list[Line]:
        return [("tags", _counted(names, np.count_nonzero(labels > 0, axis=0), most)), *_unknown_lines(labels)]

    def caption(self, value: Tensor, names: list[str]) -> str:
        return ", ".join(name for name, flag in zip(names, value, strict=True) if flag > 0) or "(no tag)"

    def absent_note(self, absent: str) -> str:
        return f"The data never has {absent}, which count as absent."


class _Numbers(_Vector):
    """Finite numbers, in the data's own units."""

    has_units = True
    most_read = 4096

    def checked(self, value: Any, names: list[str], index: int) -> Tensor:
        numbers = _as_numbers(value)
        if numbers is None or len(numbers) != len(names) or not numbers.isfinite().all():
            raise InputError(f"sample {index} has the label {value!r}, and should have {len(names)} finite numbers")
        return numbers

    def blank(self, names: list[str], image_shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(len(names), dtype=torch.float64)

    def summary(self, labels: np.ndarray, names: list[str], most: int) -> list[Line]:
        ranges = zip(names, labels.min(0), labels.max(0), strict=True)
        return [("numbers", some_of([f"{name} from {low:g} to {high:g}" for name, low, high in ranges], most))]

    def caption(self, value: Tensor, names: list[str]) -> str:
        return ", ".join(f"{name} {number:.4g}" for name, number in zip(names, value.tolist(), strict=True))

    def absent_note(self, absent: str) -> None:
        raise InputError(f"the data lacks the model's {absent}")


class _Mask(Field):
    """A class's index for each pixel, or IGNORED."""

    has_names = True
    is_dense = True
    outputs = "classes"
    most_read = 1024

    def checked(self, value: Any, names: list[str], index: int) -> Tensor:
        return tv_tensors.Mask(as_mask(value, len(names), index))

    def blank(self, names: list[str], image_shape: tuple[int, ...]) -> Tensor:
        return torch.full(image_shape, IGNORED, dtype=torch.int16)

    def statistic(self, value: Tensor, names: list[str]) -> np.ndarray:
        """Returns the number of pixels in each class."""
        classes = value.numpy()
        return np.bincount(classes[classes != IGNORED], minlength=len(names))

    def caption(self, value: Tensor, names: list[str]) -> str:
        return some_of([names[index] for index in value.unique().tolist() if index != IGNORED])

    def default_coding(self, names: list[str]) -> MaskCoding:
        return MaskCoding.of_indices(len(names))


class _PixelNumbers(Field):
    """Numbers for each pixel: `numbers` and `has_data`, each [numbers, height, width]. Without data, a number is 0."""

    has_names = True
    has_units = True
    is_dense = True
    most_read = 1024

    def checked(self, value: Any, names: list[str], index: int) -> dict[str, Tensor]:
        numbers = as_numbers(value, index)
        if len(numbers) != len(names):
            raise InputError(
                f"the mask of sample {index} has the shape {list(numbers.shape)}, and should start with the count of "
                f"numbers, {len(names)}"
            )
        return {"numbers": tv_tensors.Mask(np.nan_to_num(numbers)), "has_data": tv_tensors.Mask(~np.isnan(numbers))}

    def blank(self, names: list[str], image_shape: tuple[int, ...]) -> dict[str, Tensor]:
        numbers = torch.zeros(len(names), *image_shape)
        return {"numbers": numbers, "has_data": numbers.bool()}

    def statistic(self, value: dict[str, Tensor], names: list[str]) -> np.ndarray:
        """Returns each number's count of pixels, sum and sum of squares."""
        return moments_of(np.where(value["has_data"], value["numbers"], np.nan))

    def summary(self, labels: np.ndarray, names: list[str], most: int) -> list[Line]:
        columns = zip(names, *mean_and_std(labels), labels.sum(0)[:, 0], strict=True)
        texts = [
            f"{name}: mean {mean:.4g}, deviation {std:.4g}, in {count:,.0f} pixels"
            for name, mean, std, count in columns
        ]
        return [("numbers", some_of(texts, most))]

    def caption(self, value: dict[str, Tensor], names: list[str]) -> str:
        first = value["numbers"][0][value["has_data"][0]]
        return f"{names[0]} {first.min():.4g} to {first.max():.4g}" if len(first) else "no data"

    def default_coding(self, names: list[str]) -> MaskCoding:
        return MaskCoding("numbers", [], [])


class _Text(Field):
    """A caption."""

    def checked(self, value: Any, names: list[str], index: int) -> str:
        if not isinstance(value, str):
            raise InputError(f"sample {index} should have text, and has {str(value)[:_TEXT_LENGTH]}")
        return value


_BUILT_IN = (
    _Class("class", "label", "one class"),
    _Tags("tags", description="tags"),
    _Numbers("numbers", description="numbers"),
    _Mask("mask", description="a mask"),
    _PixelNumbers("pixel_numbers", "mask", "a mask of numbers"),
    _Text("text", description="text"),
    Field("any", "label", "a label of its own"),
)
FIELDS = {field.name: field for field in _BUILT_IN}


@dataclass(frozen=True)
class Fields:
    """The fields that a Task needs. At most one of them has names."""

    members: tuple[Field, ...] = ()

    @classmethod
    def of(cls, labels: str | Sequence[str]) -> "Fields":
        """Returns the fields that `Task.labels` names. A name that is not built in is a key of the user's Dataset."""
        names = [labels] if isinstance(labels, str) else labels
        return cls(tuple(FIELDS.get(name) or Field(name) for name in names if name != "none"))

    def __iter__(self) -> Iterator[Field]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    @property
    def main(self) -> Field:
        """The field that the data's names belong to; else the first; else one that has no properties."""
        named = [field for field in self if field.has_names]
        return (*named, *self, Field("none"))[0]

    def checked(self, sample: Sample, names: list[str], index: int) -> Sample:
        """Returns the image and these fields of sample `index`, in the form that a Task gets."""
        checked = {"image": sample["image"]}
        for field in self:
            if field.key not in sample:
                raise InputError(f"this task needs {field.description} for each image, which sample {index} lacks")
            checked[field.key] = field.checked(sample[field.key], names, index)
        return checked


def read_labels(samples: Samples, field: Field, names: list[str], world: World) -> np.ndarray:
    """Returns `field.statistic` of each sample, or of a seeded few. All ranks call this, and share the reading."""
    known = known_labels(samples)
    if known is not None:
        return known
    indices = np.sort(generator_for("labels").permutation(len(samples))[: field.most_read]).tolist()

    def read(index: int) -> np.ndarray:
        reseed_host("labels", index)
        try:
            sample = Fields((field,)).checked(samples[index], names, index)
        except DamagedSample as error:
            raise InputError(str(error)) from None
        return field.statistic(sample[field.key], names)

    with host_generators_restored():
        return np.stack(world.share_out(read, indices))


def _counted(names: list[str], counts: np.ndarray, most: int) -> str:
    return some_of([f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)], most)


def _unknown_lines(tags: np.ndarray) -> list[Line]:
    count = np.count_nonzero(np.isnan(tags))
    return [("", f"unknown, and so neither learnt nor scored: {count:,} of {tags.size:,} values")] if count else []


def _as_numbers(value: Any) -> Tensor | None:
    try:
        return torch.from_numpy(np.array(value, dtype=np.float64).reshape(-1))
    except (TypeError, ValueError):
        return None
