"""Finds where the table in a text file starts: its separator, its header and the columns that name files."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from .files import has_ending

_SEPARATORS = ",\t;| "
_MOST_TITLE_LINES = 20
IsFile = Callable[[str], bool]


class Row(NamedTuple):
    line: int  # from 1
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Start(NamedTuple):
    """The first lines of a table."""

    separator: str
    header: list[str]  # empty if there is none
    rows: list[Row]
    full_row: Row  # the first that has a file and a label
    file_columns: list[int]
    titles: list[int]  # the lines above the header


def find_start(text: str, labelled: bool, is_file: IsFile) -> Start | None:
    """Returns the start of the table, under the separator that parts the most files' names from the rest."""
    head = text[: 2**20].split("\n")[: _MOST_TITLE_LINES + 2]
    found = [start for separator in _SEPARATORS if (start := _start(head, separator, 2, is_file))]
    if not labelled and all(start.separator == " " and start.file_columns[0] for start in found):
        return _start(head, "\t", 1, is_file)  # the spaces are within the names

    def parted_rows(start: Start) -> tuple[int, int]:
        count = sum(len(row.cells) > 1 and is_file(row.cell(start.file_columns[0])) for row in start.rows)
        return count, -start.rows[0].line

    return max(found, key=parted_rows, default=None)


def cells_of(line: str, separator: str) -> list[str]:
    """Returns the cells of one row, without the spaces around them."""
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().strip("\u200b\ufeff") for cell in cells]


def is_comment(line: str, separator: str) -> bool:
    """Returns whether a line starts with a # that belongs to no file's name and no colour."""
    if not line.startswith("#"):
        return False
    cells = cells_of(line, separator)
    return not has_ending(cells[0]) and not (len(cells) > 1 and re.fullmatch("#([0-9a-fA-F]{3}){1,2}", cells[0]))


def _start(head: list[str], separator: str, least_cells: int, is_file: IsFile) -> Start | None:
    """Returns the table that starts at the first cell which names a file. The row above that is its header."""
    every = list(_rows(head, separator))
    rows = [row for row in every if not is_comment(head[row.line - 1], separator)]
    for position, row in enumerate(rows):
        columns = [column for column, cell in enumerate(row.cells) if is_file(cell)]
        if not columns or len(row.cells) < least_cells:
            continue
        while position and _is_faulty_row(rows[position - 1], rows[position:], columns[0], is_file):
            position -= 1
        header = rows[position - 1].cells if position else _commented_header(every, rows[0], separator)
        header = [unicodedata.normalize("NFC", cell) for cell in header]
        if sum(map(bool, header)) < least_cells:  # a title
            header = []
        titles = [title.line for title in rows[: max(0, position - bool(header))]]
        return Start(separator, header, rows[position:], row, columns, titles)
    return None


def _is_faulty_row(above: Row, rows: list[Row], column: int, is_file: IsFile) -> bool:
    """Returns whether the line above the table is a row without a label or with a wrong path, and so no header."""
    if is_file(above.cells[0]):
        return True
    if len(above.cells) != len(rows[0].cells) or len(above.cells) < 2:
        return False
    folder, slash, _ = rows[0].cell(column).partition("/")
    if folder and slash and above.cell(column).startswith(folder + slash):
        return True
    label_column = 0 if column else 1
    label = above.cells[label_column]
    return len(above.cells) == 2 and bool(label) and any(label == row.cell(label_column) for row in rows)


def _commented_header(every: list[Row], first: Row, separator: str) -> list[str]:
    """Returns a header that starts with #, as NumPy's do, or an empty list if there is none."""
    above = [row.cells for row in every if row.line < first.line][-1:]
    if separator == " " or not above or len(above[0]) != len(first.cells) or any(map(has_ending, above[0])):
        return []
    return [above[0][0].lstrip("# "), *above[0][1:]]


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    """Yields the rows that are not empty."""
    stripped = (f"{line.strip(' ')}\n" for line in lines)
    reader = csv.reader(stripped, delimiter=separator, skipinitialspace=True)
    line = 1
    with suppress(csv.Error):  # under a wrong separator, a quote may swallow all the rest
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(line, [cell.strip().strip("\u200b\ufeff") for cell in cells])
            line = reader.line_num + 1
