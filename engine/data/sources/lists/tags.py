"""Reads any number of tags from each row of a list: from one cell, or from a column of 0 and 1 per tag."""

import re
import sys
from collections import Counter
from functools import cache
from itertools import islice

import numpy as np

from .....models.errors import InputError, some_of
from ....config import DataConfig
from ...class_checks import MISSING_LABELS
from ..split_names import SPLIT_FLAGS
from .classes import FLAGS, LABEL_HEADERS, ListLabels, Vocabulary, columns_note
from .rows import Row, Table, tidy_label

_TAG_HEADERS = ("tags", "tag", "classes", "categories", *LABEL_HEADERS)
_SEPARATORS = ";|,"
_QUOTED_LIST = re.compile(r"""(\[|\{|c?\()\s*['"]""")
_MOST_CELLS = 2**31


def read_tags(tables: list[Table], data: DataConfig) -> ListLabels:
    """Returns each table's tags as 0 and 1, [rows, tags]."""
    found = []  # for each table, each row's tags by name
    columns = []  # for each table with a column per tag, their names
    note = ""
    for table in tables:
        flags, cell = _find_columns(table, data.columns.label)
        if cell is None:
            found.append([_flagged(table, row, flags) for row in table.rows])
            columns.append([table.name_of(column) for column in flags])
        else:
            found.append(_listed(table, cell, data.tag_separator))
        note = note or columns_note("tags", table, flags if cell is None else [cell])
        _refuse_contradictions(table, found[-1])
    if len(columns) == 2 and set(columns[0]) != set(columns[1]):
        odd = some_of(sorted(set(columns[0]) ^ set(columns[1])))
        raise InputError(f"only one of {tables[0].path} and {tables[1].path} has a column of 0 and 1 for {odd}")
    given = data.classes or (columns[0] if columns else [])
    vocabulary = Vocabulary((tag for tags in found[0] for tag in tags), given, tables[0])
    if not vocabulary.names:
        raise InputError(f"{tables[0].path} holds no tags")
    labels = []
    for table, rows in zip(tables, found, strict=True):
        if len(rows) * len(vocabulary.names) > _MOST_CELLS:
            raise InputError(f"{table.path} is past the limit of {_MOST_CELLS:,} for its rows times its tags")
        labels.append(np.zeros((len(rows), len(vocabulary.names)), dtype=np.uint8))
        for position, (row, tags) in enumerate(zip(table.rows, rows, strict=True)):
            labels[-1][position, [vocabulary.index(tag, table, row) for tag in tags]] = 1
    return ListLabels(labels, vocabulary.names, [note])


def _refuse_contradictions(table: Table, tags: list[list[str]]) -> None:
    """Refuses rows that give one file different tags."""
    files = np.fromiter((hash(table.file_of(row)) for row in table.rows), np.int64)
    _, firsts, inverse = np.unique(files, return_index=True, return_inverse=True)
    for row, own, earlier in zip(table.rows, tags, firsts[inverse], strict=True):
        if set(tags[earlier]) != set(own):
            line = next(islice(table.rows, earlier, None)).line
            raise table.error(row, f"this file has other tags in line {line}. Put all of a file's tags in one row.")


def _find_columns(table: Table, named: list[str]) -> tuple[list[int], int | None]:
    """Returns the columns of 0 and 1 with None, or else no columns with the one that lists tags."""
    candidates = [table.column(name) for name in named]
    if not candidates:
        candidates = [column for column in table.other_columns if table.name_of(column).lower() not in SPLIT_FLAGS]
    if not candidates:
        raise InputError(f"{table.path} holds no tags")
    flags = [column for column in candidates if _holds_flags(table, column)]
    called = None if named else table.column_called(_TAG_HEADERS)
    if len(named) > 1:
        return candidates, None
    if called is not None and called not in flags:
        return [], called
    if flags and (table.header or len(flags) == len(candidates) > 1):
        return flags, None
    if len(candidates) == 1 or (not table.header and min(candidates) > table.path_column):
        return [], candidates[0]
    choices = some_of([table.name_of(column) for column in candidates])
    raise InputError(f"{table.path}: several columns could hold the tags ({choices}). Name one in data.columns.label.")


def _holds_flags(table: Table, column: int) -> bool:
    """Returns whether most cells look like 0 or 1. An odd one is then reported, and its column is not dropped."""
    counts = Counter(row.cell(column) for row in table.rows)
    del counts[""]
    flags = sum(count for cell, count in counts.items() if tidy_label(cell).lower() in (*FLAGS, "-1", "-1.0", "x"))
    return flags >= 0.75 * counts.total() and not any(mark in cell for cell in counts for mark in ";|")


def _flagged(table: Table, row: Row, columns: list[int]) -> list[str]:
    """Returns the names of the columns that are 1 in this row."""
    if table.header and any(row.cells[len(table.header) :]):
        raise table.error(row, "this row has more cells than the header")
    tags = []
    for column in columns:
        flag = FLAGS.get(tidy_label(row.cell(column)).lower())
        if flag is None:
            raise table.error(row, f"{table.name_of(column)} is '{row.cell(column)}', and should be 0 or 1")
        if flag:
            tags.append(table.name_of(column))
    return tags


def _listed(table: Table, column: int, separator: str | None) -> list[list[str]]:
    """Returns each row's tags. If the file's own separator parts them, they run on into the cells to the right."""
    runs_on = not table.header or column == len(table.header) - 1
    cells = []
    for row in table.rows:
        if not runs_on and any(row.cells[len(table.header) :]):
            raise table.error(row, "this row has more cells than the header. Put its tags in quotes.")
        own = row.cells[column:] if runs_on and column > table.path_column else [row.cell(column)]
        cells.append([sys.intern(part) for cell in own for part in _unbracketed(cell)])
    if separator is None:
        are_quoted = all(
            not own or _QUOTED_LIST.match(row.cell(column)) or own == [""]
            for row, own in zip(table.rows, cells, strict=True)
        )
        separator = "\n" if are_quoted else _separator(table, cells)
    tidied = cache(tidy_label)  # so that all rows with a tag share one string
    rows = [[tidied(tag.strip()) for cell in row for tag in cell.split(separator) if tag.strip()] for row in cells]
    for row, tags in zip(table.rows, rows, strict=True):
        if len(set(tags)) < len(tags) and set(tags) <= {"0", "1"}:
            raise table.error(row, "these look like a 0 or 1 for each tag. Give each tag a column, with its name.")
        if len(tags) == 1 and tags[0].lower() in MISSING_LABELS:
            raise table.error(
                row, f"'{tags[0]}' could mean no tags or unknown ones. Empty the cell, or remove the row."
            )
    return rows


def _unbracketed(cell: str) -> list[str]:
    """Returns the items of a list or set as Python, NumPy and R print it, or else the whole cell."""
    if cell in ("set()", "()", "character(0)"):
        return []
    found = re.fullmatch(r"(?s)\[(.*)\]|\{(.*)\}|c?\((['\"].*)\)", cell)
    if not found:
        return [cell]
    inner = "".join(found.groups(default=""))
    return [quoted[2] for quoted in re.finditer(r"(?<!\w)(['\"])(.*?)\1", inner)] or [inner]


def _separator(table: Table, rows: list[list[str]]) -> str:
    """Returns the one separator that occurs among the tags, or a newline if none does."""
    text = "\n".join(cell for row in rows for cell in row)
    used = [separator for separator in _SEPARATORS if separator in text]
    if len(used) > 1:
        raise InputError(f"{table.path} has both '{used[0]}' and '{used[1]}' among its tags. Set data.tag_separator.")
    if not used and " " in text and all(len(row) <= 1 or not any(row[1:]) for row in rows):
        row, cell = next((row, cells[0]) for row, cells in zip(table.rows, rows, strict=True) if " " in "".join(cells))
        raise table.error(row, f"'{cell}' could be one tag or several. Set data.tag_separator to ';' or to ' '.")
    return used[0] if used else "\n"
