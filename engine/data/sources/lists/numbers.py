"""One or several numbers for each row of a list."""

import math
import re
from itertools import islice

import numpy as np

from .....models.errors import InputError
from ....config import DataConfig
from ...splits import number_names
from .classes import ROWS_THAT_TELL, ListLabels, columns_note
from .rows import Row, Table

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NO_TARGET = re.compile(r"(?i:(.*[\W_])?(id|idx|index|fold|kfold|split))|.*[a-z](Id|ID)")


def read_numbers(tables: list[Table], data: DataConfig) -> ListLabels:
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
        candidates = [c for c in candidates if _holds_numbers(table, c) and not _NO_TARGET.fullmatch(table.name_of(c))]
        candidates = [column for column in candidates if not _is_bookkeeping(table, column)] or candidates
    if not candidates:
        raise InputError(f"{table.path} has no column of numbers to learn. Name one in data.columns.label.")
    return candidates


def _holds_numbers(table: Table, column: int) -> bool:
    """An odd cell among numbers is a mistake to name, and no reason to pass over its column."""
    cells = [cell for row in islice(table.rows, ROWS_THAT_TELL) if (cell := row.cell(column))]
    return 2 * sum(
        bool(re.match(r"[-+\u2212$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)?( ?[%a-zA-Z]*)$", cell)) for cell in cells
    ) > len(cells)


def _is_bookkeeping(table: Table, column: int) -> bool:
    """R's row numbers, or the images' common size."""
    title, cells = table.name_of(column).lower(), [row.cell(column) for row in islice(table.rows, ROWS_THAT_TELL)]
    if title in ("x", "...1"):
        return cells == [str(number) for number in range(1, len(cells) + 1)]
    return title.endswith(("width", "height")) and len(set(cells)) == 1


def _refuse_long_rows(table: Table) -> None:
    width = len(table.header or table.rows.first.cells)
    for row in table.rows:
        if any(row.cells[width:]):
            raise table.error(row, f"this row has more than {width} cells. Write decimals with a point.")


def _numbers(table: Table, column: int) -> np.ndarray:
    name, numbers = table.name_of(column), np.empty(len(table.rows))
    first_with: dict[str, Row] = {}  # a comma, or a point
    is_decimal: set[str] = set()  # those marks that somewhere cannot be for thousands
    for place, row in enumerate(table.rows):
        cell = row.cell(column).replace("\u2212", "-")
        if not _NUMBER.fullmatch(cell) or not math.isfinite(number := float(cell.replace(",", "."))):
            raise table.error(row, f"{name} is {f'{cell!r}' if cell else 'empty'}, and should be a plain number")
        numbers[place] = number
        if mark := "," if "," in cell else "." if "." in cell else None:
            first_with.setdefault(mark, row)
            if mark not in is_decimal and not _COULD_BE_THOUSANDS.fullmatch(cell):
                is_decimal.add(mark)
    if (comma := first_with.get(",")) and ("," not in is_decimal or "." in first_with):
        raise table.error(
            comma, f"the comma in {name} '{comma.cell(column)}' could mark decimals or thousands. Write 1234.5."
        )
    # Semicolons part the columns where a comma marks decimals, and there a point marks thousands.
    if table.separator == ";" and (point := first_with.get(".")) and "." not in is_decimal:
        raise table.error(
            point,
            f"the point in {name} '{point.cell(column)}' could mark decimals or thousands. Leave out marks for "
            "thousands, or part the columns with commas.",
        )
    return numbers
