"""Reads a caption from each row of a list."""

from array import array
from dataclasses import dataclass

import numpy as np

from .....models.errors import InputError, some_of
from ..source import TEXT_COLUMNS
from .rows import Table, plain


@dataclass(frozen=True)
class ListedTexts:
    """A column of text as one block of bytes, which loader workers share."""

    column: int
    content: bytes
    bounds: np.ndarray  # [rows + 1]: where the texts start and end

    def __getitem__(self, index: int) -> str:
        return self.content[self.bounds[index] : self.bounds[index + 1]].decode()

    def identity(self) -> bytes:
        return self.content + self.bounds.tobytes()


def read_texts(table: Table, named: str | None, has_labels: bool) -> ListedTexts:
    """Returns the text in each row. `has_labels` tells that another field is read from the table too."""
    if has_labels and not table.header:
        raise InputError(f"{table.path} needs a header, so that its text can be told from its labels")
    column = table.column(named) if named else _text_column(table, has_labels)
    width = len(table.header or table.rows.first.cells)
    content = bytearray()
    bounds = array("q", [0])
    for row in table.rows:
        if any(row.cells[width:]):
            raise table.error(
                row, f"this row has more than {width} cells. Put text that holds {table.separator!r} in quotes."
            )
        if not row.cell(column):
            raise table.error(row, "this row has no text")
        content += row.cell(column).encode()
        bounds.append(len(content))
    return ListedTexts(column, bytes(content), np.array(bounds))


def _text_column(table: Table, has_labels: bool) -> int:
    found = [column for column, title in enumerate(table.header) if plain(title) in TEXT_COLUMNS]
    if not found and not has_labels:
        found = table.other_columns
    if not found:
        raise InputError(f"{table.path} has no column called caption or text. Name one in data.columns.label.")
    if len(found) > 1:
        choices = some_of([table.name_of(column) for column in found], 8)
        raise InputError(
            f"{table.path}: several columns could hold the text ({choices}). Name one in data.columns.label. Put "
            f"text that holds {table.separator!r} in quotes."
        )
    return found[0]
