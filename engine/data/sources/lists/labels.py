"""Gives a table's files the labels and groups that a task needs."""

import re
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ...splits import Files, Splits, where
from ..source import Request
from .classes import read_classes
from .numbers import read_numbers
from .table import Table, row_with
from .tags import read_tags

F = TypeVar("F", bound=Files)
_READERS = {"class": read_classes, "tags": read_tags, "numbers": read_numbers}
_NO_ID = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*|\[.*\]")  # a measurement, or a list


def labelled_splits(tables: list[Table], files: list[F], request: Request, origins: list[str]) -> Splits:
    """Returns the splits of one or two tables' files, with a note on the columns that are read."""
    data = request.data
    if data.group not in (None, "none") and "{group}" not in str(data.group):
        columns = [table.column(str(data.group)) for table in tables]
        tables = [table.without(column) for table, column in zip(tables, columns, strict=True)]
        files = [_grouped(*split) for split in zip(files, tables, columns, strict=True)]
    field = request.fields.main
    if field.name not in _READERS:
        return request.split(files[0], files[1] if len(files) > 1 else None, [], origins)

    data = data.model_copy(update={"columns": data.columns.model_copy(update={"label": request.columns_of(field)})})
    labels, names, columns, is_kept = _READERS[field.name](tables, data, request.names)
    files = [replace(own, labels=own_labels, key=field.key) for own, own_labels in zip(files, labels, strict=True)]
    samples = [where(own, own_kept) for own, own_kept in zip(files, is_kept, strict=True)]
    splits = request.split(samples[0], samples[1] if len(samples) > 1 else None, names, origins)
    first = tables[0]
    rest = [column for column in first.other_columns if column not in columns]
    note = f"files from {first.name_of(first.path_column)}; labels from {first.names_of(columns)}"
    note += f"; passed over: {first.names_of(rest)}" if rest else ""
    left_out = sum(map(len, files)) - sum(map(len, samples))
    note += f"; {left_out:,} rows have no label, or add a tag to an earlier one" if left_out else ""
    may_ask = splits.is_held_out and data.group is None and first.header
    return replace(splits, notes=[note], group_columns=_possible_ids(first, rest) if may_ask else {})


def _grouped(files: F, table: Table, column: int) -> F:
    codes, values = table.coded(column)
    if "" in values:
        raise table.error(row_with(codes, values.index("")), f"this row has no {table.name_of(column)}: see data.group")
    return replace(files, groups=(codes, values))


def _possible_ids(table: Table, columns: list[int]) -> dict[str, np.ndarray]:
    """Returns, by their names in a config, the codes of those columns that are whole and hold no fractions."""
    found = {}
    for column in columns:
        codes, values = table.coded(column)
        if column not in table.list_columns and "" not in values and not any(map(_NO_ID.fullmatch, values)):
            found[table.key_of(column)] = codes
    return found
