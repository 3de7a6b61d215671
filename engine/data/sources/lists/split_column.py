"""Divides a list by its column of splits."""

import re
from typing import NamedTuple

import numpy as np

from .....models.errors import some_of
from ...unsettled import Unsettled
from ..source import Request
from ..split_names import SPLIT_NAMES, TRAINING_NAMES
from .classes import FLAGS
from .table import Table, row_with, tidy_label

_FLAG_TITLE = re.compile(f"is[ _]?({'|'.join(SPLIT_NAMES)})")  # a column of true and false, as fastai's is_valid


class Part(NamedTuple):
    """The rows of one split."""

    table: Table
    origin: str


def divide_by_split_column(parts: list[Part], request: Request, notes: list[str]) -> list[Part]:
    """Returns the rows to train on, and any to score. Only the first list is divided."""
    table = parts[0].table
    column = _split_column(table, request)
    if column is None:
        return parts
    title = table.name_of(column)
    codes, splits = _splits_in(table, column)
    for code, split in enumerate(splits):
        if split not in SPLIT_NAMES:
            row = row_with(codes, code)
            problem = f"{table.place(row)}: {title} is '{table.cell(row, column)}', and should be train, val or test."
            raise Unsettled(f"{problem} It can be ignored, and all rows used.", [{"columns": {"split": "none"}}])
    table = table.without(column)
    others = [
        Part(other.without(other.column(title)) if title in other.header else other, at) for other, at in parts[1:]
    ]
    if not {*splits} & {*TRAINING_NAMES}:  # a list that is only to be scored
        return [Part(table, parts[0].origin), *others]
    split_of = np.array(splits)[codes]

    def rows_of(names: list[str]) -> Part:
        origin = f"the rows of {table.path} that {title} gives to {' or '.join(names)}"
        return Part(table.where(np.isin(split_of, names)), origin)

    training = [split for split in TRAINING_NAMES if split in splits]
    scored = [split for split in request.val_names if split in splits][:1]
    if others and others[0].table.path != table.path:
        scored = []
    else:
        others = [rows_of(scored)] if scored else []
    unused = [
        f"{np.sum(split_of == one):,} rows whose {title} is {one}" for one in sorted({*splits} - {*training, *scored})
    ]
    if unused:
        notes.append(f"not used: {some_of(unused)}")
    return [rows_of(training), *others]


def _split_column(table: Table, request: Request) -> int | None:
    """Returns the column that the config names, or else the one that holds splits."""
    named = request.data.columns.split
    if named is not None:
        return None if named == "none" else table.column(named)
    found = []
    for column in table.other_columns if len(table.other_columns) > bool(request.fields) else table.titled("split"):
        if len(table.columns[column].unique()) <= 3 * len(SPLIT_NAMES) or table.title(column).lower() == "split":
            splits = {*_splits_in(table, column)[1]}
            if splits <= {*SPLIT_NAMES} or (table.title(column).lower() == "split" and len(splits) > 1):
                found.append(column)
    is_old = request.settled is not None and not request.settled.is_strict  # and so may have used all rows
    if len(found) > 1 or (found and is_old and table.title(found[0]).lower() != "split"):
        choices = [table.choice("split", [column]) for column in found] + [{"columns": {"split": "none"}}]
        raise Unsettled(f"{table.path} could be divided into splits by {table.names_of(found)}.", choices)
    return found[0] if found else None


def _splits_in(table: Table, column: int) -> tuple[np.ndarray, list[str]]:
    """Returns a column's values in lower case, coded. Those of a column such as is_valid become splits' names."""
    codes, cells = table.coded(column)
    cells = [tidy_label(cell).lower() for cell in cells]
    title = _FLAG_TITLE.fullmatch(table.title(column).lower())
    if title and {*cells} <= FLAGS.keys():
        other = "val" if title[1] in TRAINING_NAMES else "train"
        cells = [title[1] if FLAGS[cell] else other for cell in cells]
    return codes, cells
