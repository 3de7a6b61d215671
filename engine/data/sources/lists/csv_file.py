"""Reads a CSV or TSV file as a table, with pyarrow."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .....models.errors import InputError, some_of
from ....config import DataConfig
from ....text_files import read_text
from ...unsettled import Unsettled
from .dialect import Start, cells_of, find_start, is_comment
from .files import ListedFiles, has_ending
from .table import ITEM_SEPARATOR, Table, text_array

_PADDING = " \t\n\xa0\u200b\ufeff"


def read_csv(path: Path, files: ListedFiles, data: DataConfig, labelled: bool) -> Table:
    """Returns the table in a file, without its titles, comments and empty rows."""
    text = read_text(path, limit_mb=2048)
    start = find_start(text, labelled, has_ending)
    if start is None or data.columns.path:
        start = find_start(text, labelled, lambda cell: has_ending(cell) or files.exists(cell)) or start
    if start is None:
        files.propose_place(re.split(r"[,\t;|\n]", "\n".join(text[: 2**20].split("\n")[:5])), path)
        raise InputError(
            f"{path} does not start with rows of an image's path and its label, such as cats/1.jpg,cat. Names "
            f"without an ending are looked for as {files.place_of('NAME')}.*: see data.root and data.images."
        )
    header = _whole_header(start, path, data)
    first_line = start.rows[0].line
    text, hidden = _without_comments(text, start)
    text = text.split("\n", first_line - 1)[-1]
    *columns, overflow, lines = _parse(text, start.separator, len(header or start.full_row.cells), path, first_line)
    numbers = np.asarray(lines)
    table = Table(path, header, columns, 0, numbers, separator=start.separator, overflow=overflow)
    table = replace(table, path_column=_path_column(table, start, data.columns.path))

    is_filled = np.logical_or.reduce([np.asarray(table.is_filled(column)) for column in range(len(columns))])
    table = table if is_filled.all() else table.where(is_filled)
    if '"' in text:
        _refuse_swallowed_rows(table, files)
    notes = [f"{path}: passed over as titles: line {some_of(list(map(str, start.titles)))}"] if start.titles else []
    if hidden:
        advice = "Put a label that starts with # in quotes."
        notes.insert(0, f"{path}: passed over as comments: line {some_of(hidden)}. {advice}")
    return replace(table, notes=tuple(notes))


def _whole_header(start: Start, path: Path, data: DataConfig) -> list[str]:
    """Returns a title for each column. A header that is one short may lack the first, as R's does, or the last."""
    rows = start.rows[:-1] or start.rows  # the last may be cut off
    is_short = all(len(row.cells) == len(start.header) + 1 for row in rows) and any(row.cells[-1] for row in rows)
    if not start.header or not is_short:
        return start.header
    has_row_numbers = start.file_columns[0] > 0 and all(row.cells[0].isdecimal() for row in rows)
    untitled = data.columns.untitled or ("first" if has_row_numbers else None)
    if untitled is None:
        raise Unsettled(
            f"the header of {path} has one title fewer than its rows have cells: '{start.header[0]}' could stand "
            f"above '{rows[0].cells[1]}', if the first column is untitled, or above '{rows[0].cells[0]}'.",
            [{"columns": {"untitled": side}} for side in ("first", "last")],
        )
    return ["", *start.header] if untitled == "first" else start.header


def _path_column(table: Table, start: Start, named: str | None) -> int:
    if named is not None:
        return table.column(named)
    columns = [column for column in start.file_columns if column < len(table.columns)]
    if len(columns) > 1:
        problem = f"{table.path}: several columns could name the images ({table.names_of(columns)})."
        raise Unsettled(problem, [table.choice("path", [column]) for column in columns])
    if not columns:
        raise InputError(f"{table.path}:{start.full_row.line}: this row has more cells than the header")
    return columns[0]


def _without_comments(text: str, start: Start) -> tuple[str, list[str]]:
    """Returns the text with its comments emptied, and the lines of those that name a file."""
    if not text.startswith("#") and "\n#" not in text:
        return text, []
    lines = text.split("\n")
    hidden = []
    is_in_quotes = False
    for number, line in enumerate(lines):
        if is_in_quotes or not is_comment(line, start.separator):
            is_in_quotes ^= line.count('"') % 2 == 1
            continue
        if any(map(has_ending, cells_of(line, start.separator))):
            hidden.append(str(number + 1))
        lines[number] = ""
    return "\n".join(lines), hidden


def _parse(text: str, separator: str, width: int, path: Path, first_line: int) -> list[pa.Array]:
    """Returns `width` columns, one of the cells beyond them, and one of the rows' lines. Short rows are filled up."""
    ragged: dict[int, str] = {}  # by the row's index

    def put_aside(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    if separator == " ":  # which also aligns columns
        text = re.sub("(?m)^ | $", "", re.sub("  +", " ", text))
    names = [str(column) for column in range(width)]
    try:
        parsed = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=put_aside
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
        others = [cells_of(line, separator) for line in ragged.values()]
    except (pa.ArrowInvalid, csv.Error) as error:
        raise InputError(f"{path} has a quote that does not close, or a cell that is too long: {error}") from None
    columns = [column.combine_chunks() for column in parsed.columns]
    if f'{separator} "' in text:  # pyarrow knows a quote only at the very start of a cell
        columns = [pc.replace_substring_regex(column, '^ +"(.*)" *$', r"\1") for column in columns]
    overflow = None
    if ragged:
        regular = np.delete(np.arange(parsed.num_rows + len(ragged)), list(ragged))
        order = np.argsort(np.concatenate([regular, list(ragged)]))
        columns.append(pa.repeat(pa.scalar("", pa.large_string()), parsed.num_rows))
        filled = [[*(row + [""] * width)[:width], ITEM_SEPARATOR.join(filter(None, row[width:]))] for row in others]
        pairs = zip(columns, zip(*filled, strict=True), strict=True)
        *columns, overflow = (pa.concat_arrays([column, text_array(cells)]).take(order) for column, cells in pairs)
    heights = np.ones(len(columns[0]), np.int64)
    if '"' in text:
        heights += sum(np.asarray(pc.count_substring(column, "\n")) for column in columns)
    lines = pa.array(first_line + np.cumsum(heights) - heights)
    return [*(pc.utf8_trim(column, _PADDING) for column in columns), overflow, lines]


def _refuse_swallowed_rows(table: Table, files: ListedFiles) -> None:
    """Refuses a cell of several lines if one of them looks like a row of its own."""
    for column in [*table.columns, *filter(None, [table.overflow])]:
        for row in np.flatnonzero(np.asarray(pc.match_substring(column, "\n"))).tolist():
            later = [line.split(table.separator) for line in column[row].as_py().split("\n")[1:]]
            named = [cells[table.path_column].strip(' "') for cells in later if len(cells) > table.path_column]
            if any(has_ending(name) or files.exists(name) for name in named):
                raise table.error(
                    row, "a quote opens here and does not close, so the next rows would be lost in this cell"
                )
