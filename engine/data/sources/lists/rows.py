"""A table of files and their labels, whether it comes from a list or from shards."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

from .....models.errors import InputError, did_you_mean

_ROW_NUMBERS = ("", "unnamed0", "index", "x1")  # as pandas and R call them
_ROWS_PER_CHUNK = 4096


class Row(NamedTuple):
    line: int  # in the list's file, from 1; 0 for a sample of a shard
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Rows:
    """Holds rows in about the memory of their text. As Python objects they would take ten times as much."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._lines = array("q")
        self._widths = array("i")  # each row's number of cells
        self._chunks = []  # the cells of many rows, joined by zeros
        remaining = iter(rows)
        while chunk := list(islice(remaining, _ROWS_PER_CHUNK)):
            self._lines.extend(row.line for row in chunk)
            self._widths.extend(len(row.cells) for row in chunk)
            self._chunks.append("\0".join(cell for row in chunk for cell in row.cells))

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[Row]:
        for number, chunk in enumerate(self._chunks):
            cells = chunk.split("\0")
            own = slice(number * _ROWS_PER_CHUNK, (number + 1) * _ROWS_PER_CHUNK)
            start = 0
            for line, width in zip(self._lines[own], self._widths[own], strict=True):
                yield Row(line, cells[start : start + width])
                start += width

    @property
    def first(self) -> Row:
        return next(iter(self))


@dataclass(frozen=True)
class Table:
    """Rows of text, and the columns whose purpose is known so far."""

    path: Path
    separator: str
    header: list[str]  # empty if there is none
    path_column: int
    rows: Rows
    notes: tuple[str, ...] = ()
    split_column: int | None = None
    text_column: int | None = None

    @cached_property
    def other_columns(self) -> list[int]:
        """The columns that could hold labels."""
        taken = {self.path_column, self.split_column, self.text_column}
        if not self.header:
            filled = {column for row in self.rows for column, cell in enumerate(row.cells) if cell}
            is_numbered = all(row.cells[0] == str(number) for number, row in enumerate(self.rows))
            return sorted(filled - taken - ({0} if is_numbered and len(filled) > 2 else set()))
        named = [column for column, name in enumerate(self.header) if name and column not in taken]
        return [column for column in named if column or plain(self.header[0]) not in _ROW_NUMBERS]

    def where(self, is_kept: Iterable[bool]) -> "Table":
        return replace(self, rows=Rows(compress(self.rows, is_kept)))

    def file_of(self, row: Row) -> str:
        if not row.cell(self.path_column):
            raise self.error(row, "this row has no path")
        return row.cells[self.path_column].replace("\\", "/")

    def name_of(self, column: int) -> str:
        return (self.header[column] if column < len(self.header) else "") or f"column {column + 1}"

    def column_called(self, names: tuple[str, ...]) -> int | None:
        """Returns the column with the earliest of these names, however it is spelt."""
        header = [plain(cell) for cell in self.header]
        return next((header.index(name) for name in names if name in header), None)

    def column(self, name: str) -> int:
        """Returns the column that the user named: by its header, or by its number from 1."""
        if self.header.count(name) > 1:
            raise InputError(f"{self.path} has several columns called '{name}'. Give one's number from 1.")
        if name in self.header:
            return self.header.index(name)
        if name.isdecimal() and 1 <= int(name) <= len(self.header or self.rows.first.cells):
            return int(name) - 1
        hint = did_you_mean(name, self.header) if self.header else "It has no header: give a number from 1."
        raise InputError(f"{self.path} has no column '{name}'. {hint}")

    def error(self, row: Row, problem: str) -> InputError:
        """Returns an error that names the row's line, or its image if it comes from a shard."""
        return InputError(f"{self.path}:{row.line}: {problem}" if row.line else f"{row.cells[0]}: {problem}")


def plain(name: str) -> str:
    """Returns a title's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name.lower())


def tidy_label(label: str) -> str:
    """Returns a label with its accents composed, and a whole number without its decimals."""
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label))  # pandas writes 3 as 3.0
