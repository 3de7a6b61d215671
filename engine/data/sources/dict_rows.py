"""Finds the image and the fields in a Dataset whose rows are dicts, as Hugging Face's are."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from ....models.errors import InputError, did_you_mean, some_of
from ..decode.files import File, as_file
from ..fields import FIELDS, Field
from ..splits import Labelled, Sample, class_list
from .source import TEXT_COLUMNS, Request

_IMAGE_COLUMNS = ("image", "img", "pixel_values", "video", "jpg", "png", "input", "inputs", "x", "path", "file")
_LABEL_COLUMNS = ("label", "labels", "class", "cls", "target", "tags", "y")
_MASK_COLUMNS = ("mask", "annotation", "segmentation", "seg", *_LABEL_COLUMNS)

Row = Mapping[str, Any]


@dataclass(frozen=True)
class DictRows:
    """The rows of a Dataset as samples."""

    rows: Any
    image_column: str
    columns: dict[Field, list[str]]  # that each field is read from
    own_names: list[str]  # that the Dataset's indices of classes or tags stand for
    names: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row = self.rows[index]
        image = row[self.image_column]
        sample = {"image": np.array(image) if isinstance(image, list) else image}
        for field in self.columns:
            sample[field.key] = self._value(row, field)
        return sample

    def note(self) -> str:
        """Returns a line that tells the user which columns are read."""
        columns = [column for own in self.columns.values() for column in own]
        labels = f"; labels from {some_of(columns, 8)}" if columns else ""
        return f"images from {self.image_column}{labels}"

    def _value(self, row: Row, field: Field) -> Any:
        columns = self.columns[field]
        if field.name == "any" and len(columns) > 1:
            return {column: row[column] for column in columns}
        if len(columns) != 1:
            return [row[column] for column in columns]
        if field.name == "tags" and self.own_names:
            return [self.own_names[int(tag)] for tag in row[columns[0]]]
        return row[columns[0]]


@dataclass(frozen=True)
class ClassRows(DictRows, Labelled):
    """Rows whose classes were all read at the start."""

    labels: np.ndarray

    def __getitem__(self, index: int) -> Sample:
        return super().__getitem__(index) | {"label": self.labels[index]}


def open_dict_rows(rows: Any, request: Request, names: list[str]) -> DictRows:
    """Returns the rows as samples with the requested fields. `names` are the classes, if they are known."""
    first = rows[0]
    features = getattr(rows, "features", None) or {}
    image_column = _image_column(first, request.data.columns.path)
    columns = _columns_of_fields(first, image_column, request)
    is_unformatted_table = hasattr(rows, "cast_column") and rows.format["type"] is None
    if is_unformatted_table and type(features[image_column]).__name__ in ("Image", "Video"):
        # The engine's decoders keep deep pixels and report damage, so the table hands over the encoded files.
        rows = rows.cast_column(image_column, replace(features[image_column], decode=False))

    main = request.fields.main
    label_columns = columns.get(main, [])
    feature = features.get(label_columns[0]) if len(label_columns) == 1 else None
    own_names = list(getattr(getattr(feature, "feature", feature), "names", []))
    if main.name in ("tags", "numbers") and (len(label_columns) > 1 or np.ndim(first[label_columns[0]]) == 0):
        names = names or label_columns
    if main.name == "class" and len(label_columns) > 1:
        raise InputError("data.columns.label names several columns. That is for task.name multilabel or regression.")
    samples = DictRows(rows, image_column, columns, own_names, names)
    if main.name not in ("class", "tags") or len(label_columns) > 1:
        return samples

    (label_column,) = label_columns
    values = None
    if feature is not None and hasattr(rows, "with_format"):  # a table gives a column without its images
        values = list(rows.with_format(None)[label_column][:])
    if main.name == "tags":
        found = {tag for tags in values or [] for tag in tags if isinstance(tag, str)}
        return replace(samples, names=names or own_names or class_list(found, []))
    if values is None and not isinstance(first[label_column], str):
        return samples
    values = values or [rows[index][label_column] for index in range(len(rows))]
    labels, names = _class_indices(values, own_names, names, label_column)
    return ClassRows(rows, image_column, columns, own_names, names, labels)


def _class_indices(
    values: list[Any], own_names: list[str], given: list[str], column: str
) -> tuple[np.ndarray, list[str]]:
    """Returns each row's class, and the classes' names.

    Labels are matched by name. Given names that are not the Dataset's own stand for its indices.
    """
    for index, value in enumerate(values):
        if value is None or (own_names and not 0 <= value < len(own_names)):
            raise InputError(f"row {index} of the Dataset has no {column}, but {value}. Test splits often hide theirs.")
    is_by_name = bool(own_names) and (not given or set(own_names) <= set(given))
    labels = [own_names[value] if is_by_name else str(value) for value in values]
    names = given or own_names or class_list(labels, [])
    indices = {name: index for index, name in enumerate(names)}
    if given and not is_by_name and not isinstance(values[0], str) and not set(labels) <= indices.keys():
        indices = {str(index): index for index in range(len(names))}
    unknown = sorted(set(labels) - indices.keys())
    if unknown:
        raise InputError(f"the Dataset's {column} holds {some_of(unknown)}, outside the class list. See data.classes.")
    return np.array([indices[label] for label in labels], dtype=np.int32), names


def _image_column(row: Row, named: str | None) -> str:
    if named is not None:
        return _existing(row, named)
    with_images = [column for column, value in row.items() if _is_image(value)]
    by_name = [column for column in _IMAGE_COLUMNS if column in (with_images or row)]
    found = by_name[:1] or with_images
    if len(found) != 1:
        raise InputError(f"the Dataset's rows have {some_of(list(row), 8)}. Name the image in data.columns.path.")
    return found[0]


def _is_image(value: Any) -> bool:
    is_encoded = not isinstance(value, str) and isinstance(as_file(value), File)
    return is_encoded or isinstance(value, Image.Image)


def _columns_of_fields(row: Row, image_column: str, request: Request) -> dict[Field, list[str]]:
    """Returns the columns that each field is read from."""
    columns: dict[Field, list[str]] = {}
    for field in request.fields:
        named = request.columns_of(field)
        if field.name == "text":
            columns[field] = [_text_column(row, request.column_of(field))]
        elif named:
            columns[field] = [_existing(row, column) for column in named]
        elif field.name not in FIELDS:
            columns[field] = [_existing(row, field.name)]
    # A label may be whichever column is left, so it is looked for last.
    taken = {image_column}.union(*columns.values())
    free = [column for column in row if column not in taken]
    return {field: columns.get(field) or _label_columns(row, free, field) for field in request.fields}


def _text_column(row: Row, named: str | None) -> str:
    if named is not None:
        return _existing(row, named)
    found = [column for column in TEXT_COLUMNS if column in row]
    if len(found) != 1:
        raise InputError(f"the Dataset's rows have {some_of(list(row), 8)}. Name the text in data.columns.label.")
    return found[0]


def _label_columns(row: Row, free: list[str], field: Field) -> list[str]:
    if field.name == "any":
        return free
    usual = _MASK_COLUMNS if field.is_dense else _LABEL_COLUMNS
    by_name = [column for column in usual if column in free]
    found = by_name[:1] or free
    if len(found) != 1:
        raise InputError(f"the Dataset's rows have {some_of(list(row), 8)}. Name the label in data.columns.label.")
    return found


def _existing(row: Row, column: str) -> str:
    if column not in row:
        raise InputError(f"the Dataset's rows have no '{column}'. {did_you_mean(column, row)}")
    return column
