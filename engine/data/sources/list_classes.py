"""One class for each row of a list."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ....models.errors import InputError
from ...config import DataConfig
from ..splits import class_list
from .tables import Row, Table, tidy_label

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "y")


class ListLabels(NamedTuple):
    labels: list[np.ndarray]  # for each table
    names: list[str]
    notes: list[str]


class Vocabulary:
    """The names that the user gave, or else those found. With the user's, a label may also be an index."""

    def __init__(self, found: Iterable[str], given: list[str], table: Table) -> None:
        self.names = class_list(found, given)
        self._indices = {name: index for index, name in enumerate(self.names)}
        if not given:
            _refuse_near_twins(self.names, table)
        elif not any(name.isdigit() for name in given):
            self._indices |= {str(index): index for index in range(len(given))}

    def index(self, label: str, table: Table, row: Row) -> int:
        if label not in self._indices:
            raise table.error(row, f"the label '{label}' is not in the class list. See data.classes.")
        return self._indices[label]


def read_classes(tables: list[Table], data: DataConfig) -> ListLabels:
    found = [_labels(table, data.columns.label) for table in tables]
    vocabulary = Vocabulary(found[0], data.classes, tables[0])
    labels = [
        np.array([vocabulary.index(name, table, row) for name, row in zip(names, table.rows, strict=True)], np.int32)
        for names, table in zip(found, tables, strict=True)
    ]
    return ListLabels(labels, vocabulary.names, [])


def _labels(table: Table, named: list[str]) -> list[str]:
    column = _label_column(table, named)
    for row in table.rows:
        if not row.cell(column):
            raise table.error(row, "this row has no label")
    return [tidy_label(row.cells[column]) for row in table.rows]


def _label_column(table: Table, named: list[str]) -> int:
    if len(named) > 1:
        raise InputError("data.columns.label names several columns. That is for task.name multilabel or regression.")
    column = table.column(named[0]) if named else table.column_called(LABEL_HEADERS)
    if column is not None:
        return column
    first = table.rows[0]
    filled = [column for column, cell in enumerate(first.cells) if cell and column != table.path_column]
    if not filled:
        raise table.error(first, "this row has no label")
    if len(filled) > 1:
        raise table.error(
            first,
            "several columns could hold the label. Name one in data.columns.label, or add a header that calls one "
            "'label'. For several labels or numbers an image, set task.name.",
        )
    return filled[0]


def _refuse_near_twins(names: list[str], table: Table) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{table.path} has the labels '{twin}' and '{name}'. Make them alike, or list both in data.classes."
            )
