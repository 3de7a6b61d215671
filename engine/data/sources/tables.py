"""Finding the table in a CSV or TSV file: its separator, its header and the column that names the files."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ....models.errors import InputError, did_you_mean, some_of
from ...text_files import read_text
from .folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_SEPARATORS = ",\t;| "
_MOST_TITLE_LINES = 20
_ROW_NUMBERS = ("", "unnamed0", "index", "x1")  # as pandas and R call them


class Row(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    header: list[str]  # empty if there is none
    path_column: int
    rows: list[Row]
    notes: tuple[str, ...] = ()

    @property
    def other_columns(self) -> list[int]:
        """Those that could hold labels."""
        if not self.header:
            filled = {column for row in self.rows for column, cell in enumerate(row.cells) if cell}
            is_numbered = all(row.cells[0] == str(number) for number, row in enumerate(self.rows))
            return sorted(filled - {self.path_column} - ({0} if is_numbered and len(filled) > 2 else set()))
        named = [column for column, name in enumerate(self.header) if name and column != self.path_column]
        return [column for column in named if column or plain(self.header[0]) not in _ROW_NUMBERS]

    def file_of(self, row: Row) -> str:
        if not row.cell(self.path_column):
            raise self.error(row, "this row has no path")
        return row.cells[self.path_column].replace("\\", "/")

    def name_of(self, column: int) -> str:
        return self.header[column] if self.header else f"column {column + 1}"

    def column_called(self, names: tuple[str, ...]) -> int | None:
        """The column with the earliest of these names, however it is spelt."""
        header = [plain(cell) for cell in self.header]
        return next((header.index(name) for name in names if name in header), None)

    def column(self, name: str) -> int:
        """A column that the user named: by its header, or by its number from 1."""
        if name in self.header:
            return self.header.index(name)
        if name.isdecimal() and 1 <= int(name) <= len(self.header or self.rows[0].cells):
            return int(name) - 1
        hint = did_you_mean(name, self.header) if self.header else "It has no header: give a number from 1."
        raise InputError(f"{self.path} has no column '{name}'. {hint}")

    def error(self, row: Row, problem: str) -> InputError:
        return InputError(f"{self.path}:{row.line}: {problem}")


def read_table(path: Path, path_column: str | None, labelled: bool) -> Table:
    """Titles, comments and empty rows are passed over."""
    text = read_text(path, limit_mb=2048)
    start = "\n".join(text[: 2**20].split("\n")[: _MOST_TITLE_LINES + 2])
    found = [table for separator in _SEPARATORS if (table := _table_start(start, separator, path, least_cells=2))]
    if not labelled and all(table.separator == " " and table.path_column for table in found):  # spaces within names
        found = [table for table in [_table_start(start, "\t", path, least_cells=1)] if table]
    if not found:
        raise InputError(f"{path} does not start with rows of an image's path and its label, such as cats/1.jpg,cat")
    first = max(found, key=_plausibility)
    every = list(_rows(text, first.separator, path))
    rows = [row for row in every if row.line >= first.rows[0].line and not row.is_comment]
    hidden = [str(row.line) for row in every if row.is_comment and _is_file(row.cell(first.path_column))]
    note = f"{path}: passed over as comments: line {some_of(hidden)}. Put a label that starts with # in quotes."
    column = first.path_column if path_column is None else first.column(path_column)
    return Table(path, first.separator, first.header, column, rows, (note,) if hidden else ())


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def tidy_label(label: str) -> str:
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label))  # pandas writes 3 as 3.0


def _table_start(text: str, separator: str, path: Path, least_cells: int) -> Table | None:
    """The first cell that names a file shows where the table starts. The row above it is its header."""
    every = list(_rows(text, separator, path))
    rows = [row for row in every if not row.is_comment]
    for position, row in enumerate(rows):
        columns = [column for column, cell in enumerate(row.cells) if _is_file(cell)]
        if not columns or len(row.cells) < least_cells:
            continue
        while position and _is_file(rows[position - 1].cells[0]):  # rows without a label
            position -= 1
        header = rows[position - 1].cells if position else _commented_header(every, row, separator)
        header = [unicodedata.normalize("NFC", cell) for cell in header]
        if sum(map(bool, header)) < least_cells:  # a title
            header = []
        elif len(header) == len(row.cells) - 1 and columns[0] and row.cells[0].isdecimal():
            header = ["", *header]  # R leaves out the name of its row numbers
        return Table(path, separator, header, columns[0], rows[position:])
    return None


def _commented_header(every: list[Row], first: Row, separator: str) -> list[str]:
    """As NumPy writes it, or with # for the title of the row numbers."""
    above = [row.cells for row in every if row.line < first.line][-1:]
    if separator == " " or not above or len(above[0]) != len(first.cells) or any(map(_is_file, above[0])):
        return []
    return [above[0][0].lstrip("# "), *above[0][1:]]


def _plausibility(table: Table) -> tuple[int, int]:
    """A wrong separator splits off a file's name only here and there."""
    split = sum(len(row.cells) > 1 and _is_file(row.cell(table.path_column)) for row in table.rows)
    return split, -table.rows[0].line


def _rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    """Comments among them."""
    raw = ""

    def remember(line: str) -> str:
        nonlocal raw
        raw = line
        return line

    reader = csv.reader(map(remember, io.StringIO(text)), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip().strip("\u200b\ufeff") for cell in row]
            if any(cells):
                is_comment = cells[0].startswith("#") and not raw.startswith('"') and not _is_file(cells[0])
                yield Row(reader.line_num, cells, is_comment)
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}") from None


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
