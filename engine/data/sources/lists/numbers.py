"""Reads one or several numbers from each row of a list."""

import math
import re
from itertools import islice

import numpy as np

from .....models.errors import InputError
from ....config import DataConfig
from ...splits import number_names
from .classes import ROWS_TO_SNIFF, ListLabels, columns_note
from .rows import Row, Table

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_LIKE_A_NUMBER = re.compile(r"[-+\u2212$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)?( ?[%a-zA-Z]*)$")  # also with a unit
_NO_TARGET = re.compile(r"(?i:(.*[\W_])?(id|idx|index|fold|kfold|split))|.*[a-z](Id|ID)")


def read_numbers(tables: list[Table], data: DataConfig) -> ListLabels:
    """Returns each table's numbers as [rows, columns], with the first table's columns."""
    first = tables[0]
    columns = _find_columns(first, data)
    names = [first.name_of(column) for column in columns]
    labels = []
    for table in tables:
        own = [table.column(name) for name in names] if first.header and table.header else _find_columns(table, data)
        if len(own) != len(columns):
            raise InputError(f"{table.path} has {len(own)} columns of numbers, and {first.path} has {len(columns)}")
        _refuse_long_rows(table)
        labels.append(np.stack([_numbers(table, column) for column in own], axis=1))
    if not first.header:
        names = number_names(len(names))
    return ListLabels(labels, names, [columns_note("numbers", first, columns)])


def _find_columns(table: Table, data: DataConfig) -> list[int]:
    if data.columns.label:
        return [table.column(name) for name in data.columns.label]
    if data.classes and set(data.classes) <= set(table.header):
        return [table.column(name) for name in data.classes]
    candidates = table.other_columns
    called = table.column_called(("target", "label"))
    if called is not None and _holds_numbers(table, called):
        return [called]
    if len(candidates) > 1:
        candidates = [column for column in candidates if _holds_numbers(table, column)]
        candidates = [column for column in candidates if not _NO_TARGET.fullmatch(table.name_of(column))]
        candidates = [column for column in candidates if not _is_bookkeeping(table, column)] or candidates
    if not candidates:
        raise InputError(f"{table.path} has no column of numbers to learn. Name one in data.columns.label.")
    return candidates


def _holds_numbers(table: Table, column: int) -> bool:
    """Returns whether most cells look like numbers. An odd one is then reported, and its column is not dropped."""
    cells = [row.cell(column) for row in islice(table.rows, ROWS_TO_SNIFF) if row.cell(column)]
    return 2 * sum(bool(_LIKE_A_NUMBER.match(cell)) for cell in cells) > len(cells)


def _is_bookkeeping(table: Table, column: int) -> bool:
    """Returns whether a column holds R's row numbers, or a size that all images share."""
    title = table.name_of(column).lower()
    cells = [row.cell(column) for row in islice(table.rows, ROWS_TO_SNIFF)]
    if title in ("x", "...1"):
        return cells == [str(number) for number in range(1, len(cells) + 1)]
    return title.endswith(("width", "height")) and len(set(cells)) == 1


def _refuse_long_rows(table: Table) -> None:
    width = len(table.header or table.rows.first.cells)
    for row in table.rows:
        if any(row.cells[width:]):
            raise table.error(row, f"this row has more than {width} cells. Write decimals with a point.")


def _numbers(table: Table, column: int) -> np.ndarray:
    """Returns a column's numbers. Refuses a comma or a point that could mark decimals as well as thousands."""
    name = table.name_of(column)
    numbers = np.empty(len(table.rows))
    first_with: dict[str, Row] = {}  # the first row with a comma, and the first with a point
    decimal_marks: set[str] = set()  # those of the two that somewhere cannot be for thousands
    for place, row in enumerate(table.rows):
        cell = row.cell(column).replace("\u2212", "-")
        number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan
        if not math.isfinite(number):
            found = repr(cell) if cell else "empty"
            raise table.error(row, f"{name} is {found}, and should be a plain number")
        numbers[place] = number
        mark = "," if "," in cell else "."
        if mark in cell:
            first_with.setdefault(mark, row)
            if mark not in decimal_marks and not _COULD_BE_THOUSANDS.fullmatch(cell):
                decimal_marks.add(mark)
    comma = first_with.get(",")
    point = first_with.get(".")
    if comma and ("," not in decimal_marks or point):
        raise table.error(
            comma, f"the comma in {name} '{comma.cell(column)}' could mark decimals or thousands. Write 1234.5."
        )
    # Semicolons part the columns where a comma marks decimals, and there a point marks thousands.
    if table.separator == ";" and point and "." not in decimal_marks:
        raise table.error(
            point,
            f"the point in {name} '{point.cell(column)}' could mark decimals or thousands. Leave out marks for "
            "thousands, or part the columns with commas.",
        )
    return numbers
