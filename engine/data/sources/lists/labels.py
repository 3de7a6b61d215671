"""Chooses the reader for the kind of label that a task needs."""

import numpy as np

from ..source import Request
from .classes import ListLabels, read_classes
from .numbers import read_numbers
from .rows import Table
from .tags import read_tags

_READERS = {"class": read_classes, "tags": read_tags, "numbers": read_numbers}


def read_labels(tables: list[Table], request: Request, default_column: str | None = None) -> ListLabels:
    """Returns the class, tags or numbers in each row of the tables. If none of these is requested, all labels are 0.

    `default_column` holds the labels unless data.columns.label names others.
    """
    field = request.fields.main
    if field.name not in _READERS:
        return ListLabels([np.zeros(len(table.rows), dtype=np.int32) for table in tables], [], [])
    columns = request.columns_of(field)
    if not columns and default_column is not None:
        columns = [default_column]
    data = request.data.model_copy(update={"columns": request.data.columns.model_copy(update={"label": columns})})
    if field.name == "numbers" and not columns and request.names and set(request.names) <= set(tables[0].header):
        data = data.model_copy(update={"classes": request.names})  # picks the columns that a model was trained on
    return _READERS[field.name](tables, data)
