"""A Dataset whose samples are dicts, as Hugging Face's are."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from ....models.errors import InputError, did_you_mean, some_of
from ...config import DataConfig
from ..decode.files import File, as_file
from ..fields import LabelKind
from ..splits import Labelled, class_list

_INPUT_KEYS = ("image", "img", "pixel_values", "video", "jpg", "png", "input", "inputs", "x", "path", "file")
_LABEL_KEYS = ("label", "labels", "class", "cls", "target", "tags", "y")
_MASK_KEYS = ("mask", "annotation", "segmentation", "seg", *_LABEL_KEYS)


@dataclass(frozen=True)
class DictRows:
    rows: Any
    input_key: str
    label_keys: list[str]
    kind: LabelKind
    own_names: list[str]  # that its indices stand for
    names: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        row = self.rows[index]
        item, labels = row[self.input_key], [row[key] for key in self.label_keys]
        item = np.array(item) if isinstance(item, list) else item
        if self.kind == "any" and len(labels) > 1:
            return item, dict(zip(self.label_keys, labels, strict=True))
        if len(labels) != 1:
            return item, labels
        if self.kind == "tags" and self.own_names:
            return item, [self.own_names[int(tag)] for tag in labels[0]]
        return item, labels[0]


@dataclass(frozen=True)
class ClassRows(DictRows, Labelled):
    """A table's column of classes is read without its images."""

    labels: np.ndarray

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return super().__getitem__(index)[0], self.labels[index]


def as_pairs(rows: Any, data: DataConfig, kind: LabelKind, names: list[str]) -> DictRows:
    """`names` are the classes, if they are known."""
    first, features = rows[0], getattr(rows, "features", None) or {}
    input_key = _input_key(first, data.columns.path)
    label_keys = [] if kind == "none" else _label_keys(first, input_key, data.columns.label, kind)
    feature = features.get(label_keys[0]) if len(label_keys) == 1 else None
    own_names = list(getattr(getattr(feature, "feature", feature), "names", []))
    is_plain_table = hasattr(rows, "cast_column") and rows.format["type"] is None
    if is_plain_table and type(features[input_key]).__name__ in ("Image", "Video"):
        rows = rows.cast_column(input_key, replace(features[input_key], decode=False))  # so that we decode it
    if kind in ("tags", "numbers") and (len(label_keys) > 1 or np.ndim(first[label_keys[0]]) == 0):
        names = names or label_keys
    if kind == "class" and len(label_keys) > 1:
        raise InputError("data.columns.label names several columns. That is for task.name multilabel or regression.")
    if kind not in ("class", "tags") or len(label_keys) > 1:
        return DictRows(rows, input_key, label_keys, kind, own_names, names)
    is_table = feature is not None and hasattr(rows, "with_format")
    column = list(rows.with_format(None)[label_keys[0]][:]) if is_table else None
    if kind == "tags":
        found = {tag for tags in column or [] for tag in tags if isinstance(tag, str)}
        return DictRows(rows, input_key, label_keys, kind, own_names, names or own_names or class_list(found, []))
    if column is None and not isinstance(first[label_keys[0]], str):
        return DictRows(rows, input_key, label_keys, kind, own_names, names)
    column = column or [rows[index][label_keys[0]] for index in range(len(rows))]
    labels, names = _classes(column, own_names, names, label_keys[0])
    return ClassRows(rows, input_key, label_keys, kind, own_names, names, labels)


def _classes(column: list[Any], own_names: list[str], given: list[str], key: str) -> tuple[np.ndarray, list[str]]:
    """Labels go by their names. Given names that are not the Dataset's own stand for its indices."""
    for index, label in enumerate(column):
        if label is None or (own_names and not 0 <= label < len(own_names)):
            raise InputError(f"row {index} of the Dataset has no {key}, but {label}. Test splits often hide theirs.")
    is_by_name = bool(own_names) and (not given or set(own_names) <= set(given))
    spelt = [own_names[label] if is_by_name else str(label) for label in column]
    names = given or own_names or class_list(spelt, [])
    indices = {name: index for index, name in enumerate(names)}
    if given and not is_by_name and not isinstance(column[0], str) and not set(spelt) <= indices.keys():
        indices = {str(index): index for index in range(len(names))}
    if strangers := sorted(set(spelt) - indices.keys()):
        raise InputError(f"the Dataset's {key} holds {some_of(strangers)}, outside the class list. See data.classes.")
    return np.array([indices[label] for label in spelt], dtype=np.int32), names


def _input_key(row: Mapping[str, Any], named: str | None) -> str:
    if named is not None:
        return _existing(row, named)
    pictures = [key for key, value in row.items() if isinstance(value, Image.Image) or _is_encoded(value)]
    found = [key for key in _INPUT_KEYS if key in (pictures or row)][:1] or pictures
    if len(found) != 1:
        raise InputError(f"the Dataset's rows have {some_of(list(row), 8)}. Name the image in data.columns.path.")
    return found[0]


def _is_encoded(value: Any) -> bool:
    return not isinstance(value, str) and isinstance(as_file(value), File)


def _label_keys(row: Mapping[str, Any], input_key: str, named: list[str], kind: LabelKind) -> list[str]:
    if named:
        return [_existing(row, key) for key in named]
    others = [key for key in row if key != input_key]
    if kind == "any":
        return others
    found = [key for key in (_MASK_KEYS if kind == "mask" else _LABEL_KEYS) if key in others][:1] or others
    if len(found) != 1:
        raise InputError(f"the Dataset's rows have {some_of(list(row), 8)}. Name the label in data.columns.label.")
    return found


def _existing(row: Mapping[str, Any], key: str) -> str:
    if key not in row:
        raise InputError(f"the Dataset's rows have no '{key}'. {did_you_mean(key, row)}")
    return key
