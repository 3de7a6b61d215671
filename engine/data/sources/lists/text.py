"""Reads a caption from each row of a list."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from .....models.errors import InputError
from ...unsettled import Unsettled
from ..source import TEXT_COLUMNS
from .table import Table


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
    table.refuse_long_rows(f"Put text that holds {table.separator!r} in quotes.")
    if column in table.list_columns:
        raise InputError(f"{table.path} has several texts in each cell of {table.name_of(column)}. Give each a row.")
    row = table.first_row(pc.invert(table.is_filled(column)))
    if row is not None:
        raise table.error(row, "this row has no text")
    bounds = np.concatenate([[0], np.cumsum(pc.binary_length(table.columns[column]).to_numpy())])
    return ListedTexts(column, table.columns[column].buffers()[2][: bounds[-1]].to_pybytes(), bounds)


def _text_column(table: Table, has_labels: bool) -> int:
    found = table.titled(*TEXT_COLUMNS)
    if not found and not has_labels:
        found = table.other_columns
    if not found:
        raise InputError(f"{table.path} has no column called caption or text. Name one in data.columns.label.")
    if len(found) > 1:
        problem = (
            f"{table.path}: several columns could hold the text ({table.names_of(found)}). Put text that holds "
            f"{table.separator!r} in quotes."
        )
        if has_labels:
            raise InputError(f"{problem} Name each field's column in data.columns.label.")
        raise Unsettled(problem, [table.choice("label", [column]) for column in found])
    return found[0]
