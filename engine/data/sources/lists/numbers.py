"""Reads one or several numbers from each row of a list."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .....models.errors import InputError
from ....config import DataConfig
from ...splits import number_names
from ...unsettled import Unsettled
from .classes import ListLabels, labelled_rows, same_columns
from .table import Table

_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_COULD_BE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


def read_numbers(tables: list[Table], data: DataConfig, trained: list[str]) -> ListLabels:
    """Returns each table's numbers as [rows, columns], with the first table's columns."""
    first = tables[0]
    columns = [first.column(name) for name in data.columns.label] or _find_columns(first, data.classes, trained)
    labels = []
    is_kept = []
    for table in tables:
        table.refuse_long_rows("Write decimals with a point.")
        own = same_columns(first, columns, table)
        is_kept.append(labelled_rows(table, own, data))
        kept = table if is_kept[-1].all() else table.where(is_kept[-1])
        labels.append(np.zeros((len(table), len(own))))
        labels[-1][is_kept[-1]] = np.stack([_numbers(kept, column) for column in own], axis=1)
    names = [first.name_of(column) for column in columns] if first.header else number_names(len(columns))
    return ListLabels(labels, names, columns, is_kept)


def _find_columns(table: Table, given: list[str], trained: list[str]) -> list[int]:
    named = table.all_titled(given) or table.all_titled(trained)
    if named:
        return named
    # Any digit makes a candidate, so that a number with a unit or a space is reported, and its column not dropped.
    columns = [
        one for one in table.other_columns if pc.any(pc.match_substring_regex(table.columns[one], r"\d")).as_py()
    ]
    titled = [column for column in table.titled(*table.label_titles, "target") if column in columns]
    if not columns:
        raise InputError(f"{table.path} has no column of numbers to learn")
    if len(titled) == 1:
        return titled
    if len(columns) == 1 or (not table.header and len(columns) == len(given)):
        return columns
    plain = [column for column in columns if pc.all(_is_number(table, column)).as_py()]
    choices = [plain] * (len(plain) > 1) + [[column] for column in columns]
    raise Unsettled(
        f"{table.path}: several columns could hold the numbers to learn ({table.names_of(columns)}).",
        [table.choice("label", own) for own in choices],
    )


def _cells(table: Table, column: int) -> pa.Array:
    return pc.replace_substring(table.columns[column], "\u2212", "-")


def _is_number(table: Table, column: int) -> pa.Array:
    return pc.match_substring_regex(_cells(table, column), _NUMBER)


def _numbers(table: Table, column: int) -> np.ndarray:
    """Returns a column's numbers. Refuses a comma or a point that could mark decimals as well as thousands."""
    name = table.name_of(column)
    cells = _cells(table, column)
    with_points = pc.if_else(_is_number(table, column), pc.replace_substring(cells, ",", "."), "nan")
    numbers = with_points.cast(pa.float64()).to_numpy()
    row = table.first_row(~np.isfinite(numbers))
    if row is not None:
        raise table.error(row, f"{name} is {table.cell(row, column)!r}, and should be a plain number")

    has_comma = np.asarray(pc.match_substring(cells, ","))
    has_point = np.asarray(pc.match_substring(cells, "."))
    is_plain = ~np.asarray(pc.match_substring_regex(cells, _COULD_BE_THOUSANDS))
    comma = table.first_row(has_comma)
    point = table.first_row(has_point)
    if comma is not None and (point is not None or not is_plain[has_comma].any()):
        problem = f"the comma in {name} '{table.cell(comma, column)}' could mark decimals or thousands"
        raise table.error(comma, f"{problem}. Write 1234.5.")
    # Semicolons part the columns where a comma marks decimals, and there a point marks thousands.
    if table.separator == ";" and point is not None and not is_plain[has_point].any():
        problem = f"the point in {name} '{table.cell(point, column)}' could mark decimals or thousands"
        raise table.error(point, f"{problem}. Leave out marks for thousands, or part the columns with commas.")
    return numbers
