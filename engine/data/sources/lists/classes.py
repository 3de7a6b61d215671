"""Reads one class from each row of a list."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .....models.errors import InputError
from ....config import DataConfig
from ...splits import Coded, class_list
from ...unsettled import Unsettled
from .table import Table, row_with, tidy_label

FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)


class ListLabels(NamedTuple):
    """The labels of one or two tables, the names that they refer to, and the first table's columns that hold them."""

    labels: list[np.ndarray]  # for each table
    names: list[str]
    columns: list[int]
    is_kept: list[np.ndarray]  # for each table, which rows are samples


class Vocabulary:
    """Maps labels to indices into the user's names, or else those found. With the user's, a label may be an index."""

    def __init__(self, found: Iterable[str], given: list[str], table: Table) -> None:
        self.names = class_list(found, given)
        self._indices = {name: index for index, name in enumerate(self.names)}
        if not given:
            _refuse_near_twins(self.names, table)
        elif not any(name.isdigit() for name in given):
            self._indices |= {str(index): index for index in range(len(given))}

    def index(self, label: str, table: Table, codes: np.ndarray, code: int) -> int:
        """Returns a label's index. The label is in the rows that have `code`."""
        if label not in self._indices:
            problem = f"the label '{label}' is not in the class list. See data.classes."
            raise table.error(row_with(codes, code), problem)
        return self._indices[label]


def read_classes(tables: list[Table], data: DataConfig, trained: list[str]) -> ListLabels:
    """Returns each row's class as an index. The first table has the training rows."""
    first = tables[0]
    columns = [first.column(name) for name in data.columns.label] or _label_columns(first, data.classes or trained)
    if len(columns) > 1 and not _are_flags(first, columns):
        raise InputError("data.columns.label names several columns. That is for task.name multilabel or regression.")
    own_columns = [same_columns(first, columns, table) for table in tables]
    found = [_labels(table, own) for table, own in zip(tables, own_columns, strict=True)]
    is_kept = [labelled_rows(table, own, data) for table, own in zip(tables, own_columns, strict=True)]
    vocabulary = Vocabulary(filter(None, found[0][1]), data.classes or first.class_names.get(columns[0], []), first)
    labels = []
    for table, (codes, names) in zip(tables, found, strict=True):
        indices = [vocabulary.index(name, table, codes, code) if name else 0 for code, name in enumerate(names)]
        labels.append(np.array(indices, np.int32)[codes])
    return ListLabels(labels, vocabulary.names, columns, is_kept)


def labelled_rows(table: Table, columns: list[int], data: DataConfig) -> np.ndarray:
    """Returns which rows have a value in all of these columns. Others are refused, unless they may be passed over."""
    is_filled = np.array([np.asarray(table.is_filled(column)) for column in columns])
    is_labelled = np.asarray(is_filled.all(0))
    row = table.first_row(~is_labelled)
    if row is None or (data.skip_damaged and is_labelled.any()):
        return is_labelled
    empty = table.name_of(columns[is_filled[:, row].argmin()])
    problem = f"{table.place(row)}: this row has no label: {empty} is empty."
    if not is_labelled.any():
        raise InputError(problem)
    raise Unsettled(f"{problem} The {np.sum(~is_labelled):,} such rows can be passed over.", [{"skip_damaged": True}])


def same_columns(first: Table, columns: list[int], table: Table) -> list[int]:
    """Returns the columns of `table` that stand for these of the first table."""
    if len(columns) == len(table.other_columns) == 1 and first.other_columns == columns:
        return table.other_columns
    return [table.column(first.key_of(column) if table.header else str(column + 1)) for column in columns]


def _labels(table: Table, columns: list[int]) -> Coded:
    """Returns each row's class by name."""
    table.refuse_long_rows(f"Put a label that holds {table.separator!r} in quotes.")
    if len(columns) > 1:
        return _one_hot_classes(table, columns)
    codes, names = table.coded(columns[0])
    for code, name in enumerate(names):
        if "\n" in name:
            raise table.error(row_with(codes, code), "this label runs over several lines. Is a quote not closed?")
    return codes, [tidy_label(name) for name in names]


def _one_hot_classes(table: Table, columns: list[int]) -> Coded:
    """Returns the name of the one column that is 1 in each row."""
    flags = np.empty((len(table), len(columns)), np.int8)
    for place, column in enumerate(columns):
        codes, cells = table.coded(column)
        flags[:, place] = np.array([FLAGS.get(tidy_label(cell).lower(), 2) for cell in cells])[codes]
    row = table.first_row(flags.sum(1) != 1)
    if row is not None:
        problem = "exactly one of the classes' columns should be 1, and the others 0."
        raise table.error(row, f"{problem} For tags, set task.name=multilabel.")
    present, codes = np.unique(flags.argmax(1), return_inverse=True)
    return codes, [table.name_of(columns[place]) for place in present]


def _are_flags(table: Table, columns: list[int]) -> bool:
    cells = (cell for column in columns for cell in table.values(column))
    return bool(table.header) and all(tidy_label(cell).lower() in FLAGS for cell in cells)


def _label_columns(table: Table, known: list[str]) -> list[int]:
    """Returns the one column of labels, or a column of 0 and 1 for each class. `known` are the classes, if any."""
    filled = [column for column in table.other_columns if table.values(column) != [""]]
    if not filled:
        raise table.error(0, "this row has no label")
    if len(filled) == 1:
        return filled
    with_known = [column for column in filled if known and {*map(tidy_label, table.values(column))} <= {*known}]
    for columns in (table.titled(*table.label_titles), table.titled("class"), with_known, list(table.class_names)):
        if len(columns) == 1:
            return columns
    flags = [column for column in filled if _are_flags(table, [column])]
    if flags == filled:
        return flags
    choices = [flags] * (len(flags) > 1) + [[column] for column in filled]
    quoting = "" if table.header else f" If they are one label with {table.separator!r} in it, put that in quotes."
    raise Unsettled(
        f"{table.path}: several columns could hold the label ({table.names_of(filled)}).{quoting} For several labels "
        "or numbers an image, set task.name.",
        [table.choice("label", columns) for columns in choices],
    )


def _refuse_near_twins(names: list[str], table: Table) -> None:
    """Refuses names that differ only in their case or spaces."""
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(" ".join(name.casefold().split()), name)
        if twin != name:
            raise InputError(
                f"{table.path} has the labels '{twin}' and '{name}'. Make them alike, or list both in data.classes."
            )
