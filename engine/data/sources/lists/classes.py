"""Reads one class from each row of a list."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from .....models.errors import InputError, some_of
from ....config import DataConfig
from ...splits import class_list
from .rows import Row, Table, plain, tidy_label

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "y")
FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
ROWS_TO_SNIFF = 1000  # that are looked at to tell what a column holds
_NO_LABEL = re.compile(r"(image|img|file)?(width|height|size|bytes|md5|sha\d*|hash|url|date)|x|w|h")


class ListLabels(NamedTuple):
    """The labels of one or two tables, the names that they refer to, and notes for the user."""

    labels: list[np.ndarray]  # for each table
    names: list[str]
    notes: list[str]


class Vocabulary:
    """Maps labels to indices into the user's names, or else those found. With the user's, a label may be an index."""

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
    """Returns each row's class as an index. The first table has the training rows."""
    if len(data.columns.label) > 1 and not _is_one_hot(tables[0], [tables[0].column(n) for n in data.columns.label]):
        raise InputError("data.columns.label names several columns. That is for task.name multilabel or regression.")
    columns = [_label_columns(table, data.columns.label) for table in tables]
    found = [_labels(table, own, bool(data.columns.label)) for table, own in zip(tables, columns, strict=True)]
    vocabulary = Vocabulary(found[0], data.classes, tables[0])
    labels = [
        np.fromiter((vocabulary.index(name, table, row) for name, row in zip(names, table.rows, strict=True)), np.int32)
        for names, table in zip(found, tables, strict=True)
    ]
    return ListLabels(labels, vocabulary.names, [columns_note("classes", tables[0], columns[0])])


def columns_note(what: str, table: Table, columns: list[int]) -> str:
    """Returns a line that tells the user which columns are read, and which are passed over."""
    rest = [table.name_of(column) for column in table.other_columns if column not in columns]
    taken = some_of([table.name_of(column) for column in columns], 8)
    passed_over = f"; passed over: {some_of(rest, 8)}" if rest else ""
    return f"files from {table.name_of(table.path_column)}; {what} from {taken}{passed_over}"


def _labels(table: Table, columns: list[int], is_named: bool) -> list[str]:
    """Returns each row's class by name. `is_named` tells that the user chose the columns."""
    width = None
    if table.header or not is_named:
        width = len(table.header or table.rows.first.cells)
    tidied: dict[str, str] = {}  # so that all rows of a class share one string
    labels = []
    for row in table.rows:
        if width is not None and any(row.cells[width:]):
            raise table.error(
                row, f"this row has more than {width} cells. Put a label that holds {table.separator!r} in quotes."
            )
        label = row.cell(columns[0]) if len(columns) == 1 else _one_hot_class(table, row, columns)
        if label not in tidied:
            if not label:
                raise table.error(row, "this row has no label")
            if "\n" in label:
                raise table.error(row, "this label runs over several lines. Is a quote not closed?")
            tidied[label] = tidy_label(label)
        labels.append(tidied[label])
    if not table.header and not is_named:
        _refuse_further_cells(table, columns[0])
    return labels


def _refuse_further_cells(table: Table, column: int) -> None:
    """Refuses text right of the label. It may be the rest of a label, in a cell that the first row left empty."""
    for row in table.rows:
        if any(row.cells[max(column, table.path_column) + 1 :]):
            raise table.error(
                row, f"this row has a further cell. Put a label that holds {table.separator!r} in quotes."
            )


def _one_hot_class(table: Table, row: Row, columns: list[int]) -> str:
    """Returns the name of the one column that is 1 in this row."""
    flags = [FLAGS.get(tidy_label(row.cell(column)).lower()) for column in columns]
    if flags.count(True) != 1 or None in flags:
        raise table.error(
            row,
            "exactly one of the classes' columns should be 1, and the others 0. For tags, set task.name=multilabel.",
        )
    return table.name_of(columns[flags.index(True)])


def _is_one_hot(table: Table, columns: list[int]) -> bool:
    cells = (row.cell(column) for row in islice(table.rows, ROWS_TO_SNIFF) for column in columns)
    return bool(table.header) and len(columns) > 1 and all(tidy_label(cell).lower() in FLAGS for cell in cells)


def _label_columns(table: Table, named: list[str]) -> list[int]:
    """Returns the one column of labels, or a column of 0 and 1 for each class."""
    if named:
        return [table.column(name) for name in named]
    others = table.other_columns
    first = table.rows.first
    # Beside an x or among other letters, y is a coordinate or a class.
    titles = [plain(table.name_of(column)) for column in others]
    has_letters = any(len(title) == 1 and title != "y" for title in titles)
    called = table.column_called(LABEL_HEADERS[:-1] if has_letters else LABEL_HEADERS)
    if called is not None and called != table.path_column:
        return [called]
    if _is_one_hot(table, others):
        return others
    filled = [column for column in others if first.cell(column)]
    if not filled:
        raise table.error(first, "this row has no label")
    if len(filled) > 1:
        raise table.error(
            first,
            f"several columns could hold the label ({some_of([table.name_of(column) for column in filled], 8)}). Name "
            "one in data.columns.label. Put a label with spaces in quotes. For several labels or numbers an image, "
            "set task.name.",
        )
    title = table.name_of(filled[0])
    if table.header and _NO_LABEL.fullmatch(plain(title)):
        raise InputError(
            f"{table.path} has no label, but only '{title}'. If that is one, name it in data.columns.label."
        )
    return filled


def _refuse_near_twins(names: list[str], table: Table) -> None:
    """Refuses names that differ only in their case or spaces."""
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(" ".join(name.casefold().split()), name)
        if twin != name:
            raise InputError(
                f"{table.path} has the labels '{twin}' and '{name}'. Make them alike, or list both in data.classes."
            )
