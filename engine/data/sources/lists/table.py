"""A table of files and their labels, whether it comes from a CSV file, a Parquet file or shards."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .....models.errors import InputError, did_you_mean, some_of
from ...splits import Coded
from ...unsettled import Choice

ITEM_SEPARATOR = "\x1f"  # between several values that are kept in one cell


@dataclass(frozen=True)
class Table:
    """Columns of text, and the purpose of those that have one so far."""

    path: Path
    header: list[str]  # empty if there is none
    columns: list[pa.Array]
    path_column: int
    numbers: np.ndarray  # [rows]: each row's line or place in its file, from 1
    kind: Literal["text", "parquet", "shards"] = "text"
    separator: str = ","
    overflow: pa.Array | None = None  # each row's cells beyond the last column, if any row has some
    class_names: dict[int, list[str]] = field(default_factory=dict)  # by column, where the file records their order
    list_columns: frozenset[int] = frozenset()  # whose cells the file stores as lists
    taken: frozenset[int] = frozenset()  # the columns of splits, groups and text
    label_titles: tuple[str, ...] = ("label", "labels")  # by which the file itself says where its labels are
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def other_columns(self) -> list[int]:
        """The columns that could hold labels: all but those in use, empty ones without a title, and row numbers."""
        free = [column for column in range(len(self.columns)) if column not in {self.path_column, *self.taken}]
        free = [column for column in free if self.title(column) or self.first_row(self.is_filled(column)) is not None]
        if len(free) > 1 and free[0] == 0 and ((self.header and not self.header[0]) or self._counts_rows(0)):
            return free[1:]
        return free

    def coded(self, column: int) -> Coded:
        """Returns a column as indices into its distinct values, which are in the order of their first rows."""
        encoded = self.columns[column].dictionary_encode()
        return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()

    def values(self, column: int) -> list[str]:
        """Returns a column's distinct values."""
        return self.columns[column].unique().to_pylist()

    def cell(self, row: int, column: int) -> str:
        return self.columns[column][row].as_py()

    def is_filled(self, column: int) -> pa.Array:
        return pc.not_equal(self.columns[column], "")

    @staticmethod
    def first_row(condition: Any) -> int | None:
        """Returns the first row for which an array of booleans is true."""
        rows = np.flatnonzero(np.asarray(condition))
        return int(rows[0]) if len(rows) else None

    def where(self, is_kept: np.ndarray) -> "Table":
        overflow = None if self.overflow is None else self.overflow.filter(is_kept)
        columns = [column.filter(is_kept) for column in self.columns]
        return replace(self, columns=columns, overflow=overflow, numbers=self.numbers[is_kept])

    def without(self, column: int) -> "Table":
        """Returns the table with one more column that holds no labels."""
        return replace(self, taken=self.taken | {column})

    def title(self, column: int) -> str:
        return self.header[column] if self.header else ""

    def name_of(self, column: int) -> str:
        return self.title(column) or f"column {column + 1}"

    def names_of(self, columns: list[int]) -> str:
        return some_of([self.name_of(column) for column in columns], 8)

    def key_of(self, column: int) -> str:
        """Returns what names a column in a config."""
        title = self.title(column)
        return title if title and self.header.count(title) == 1 else str(column + 1)

    def choice(self, key: str, columns: list[int]) -> Choice:
        """Returns the setting of data.columns that names these columns."""
        names = [self.key_of(column) for column in columns]
        return {"columns": {key: names[0] if len(names) == 1 else names}}

    def titled(self, *titles: str) -> list[int]:
        """Returns the free columns that have one of these titles, in any letter case."""
        return [column for column in self.other_columns if self.title(column).lower() in titles]

    def all_titled(self, names: list[str]) -> list[int]:
        """Returns a column for each of these names, in any letter case, or nothing unless each has just one."""
        found = [[self.header.index(name)] if name in self.header else self.titled(name.lower()) for name in names]
        return [own[0] for own in found] if all(len(own) == 1 for own in found) else []

    def column(self, name: str) -> int:
        """Returns the column that the user named: by its header, or by its number from 1."""
        if self.header.count(name) > 1:
            raise InputError(f"{self.path} has several columns called '{name}'. Give one's number from 1.")
        if name in self.header:
            return self.header.index(name)
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        hint = did_you_mean(name, self.header) if self.header else "It has no header: give a number from 1."
        raise InputError(f"{self.path} has no column '{name}'. {hint}")

    def refuse_long_rows(self, advice: str) -> None:
        row = None if self.overflow is None else self.first_row(pc.not_equal(self.overflow, ""))
        if row is not None:
            raise self.error(row, f"this row has more than {len(self.columns)} cells. {advice}")

    def place(self, row: int) -> str:
        """Returns where a row is: its line, its number, or its image if it comes from a shard."""
        if self.kind == "shards":
            return self.cell(row, self.path_column)
        return f"{self.path}{':' if self.kind == 'text' else ', row '}{self.numbers[row]}"

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.place(row)}: {problem}")

    def _counts_rows(self, column: int) -> bool:
        first = self.cell(0, column)
        if first not in ("0", "1"):
            return False
        counts = pa.array(np.arange(len(self)) + int(first)).cast(pa.large_string())
        return self.columns[column].equals(counts)


def text_array(cells: Any) -> pa.Array:
    """Returns strings as a column of a table."""
    return pa.array(cells, pa.large_string())


def row_with(codes: np.ndarray, code: int) -> int:
    """Returns the first row of a coded column that has this value."""
    return int(np.argmax(codes == code))


def tidy_label(label: str) -> str:
    """Returns a label with its accents composed, and a whole number without its decimals."""
    return re.sub(r"^(\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label))  # pandas writes 3 as 3.0
