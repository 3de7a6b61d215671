"""Finds the table in a CSV or TSV file: its separator, its header and the column that names the files."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .....models.errors import InputError, some_of
from ....text_files import read_text
from ..indexing_progress import counted
from .files import ListedFiles, has_ending
from .rows import Row, Rows, Table, plain

_SEPARATORS = ",\t;| "
_MOST_TITLE_LINES = 20
_PATH_HEADER = re.compile(r"(image|img|file|video|clip|photo|picture|scan)?(path|file|filename|name|id)?")
_NO_IMAGE = re.compile(r"mask|seg|label|annot|thumb|target|gt$|^gt")
_COLOUR = re.compile(r"#([0-9a-fA-F]{3}|[0-9a-fA-F]{6})")
IsFile = Callable[[str], bool]


class _Line(NamedTuple):
    row: Row
    is_comment: bool
    is_quoted: bool


def read_table(path: Path, files: ListedFiles, path_column: str | None, labelled: bool) -> Table:
    """Returns the table in a file, without its titles, comments and empty rows."""
    text = read_text(path, limit_mb=2048)
    start = "\n".join(text[: 2**20].split("\n")[: _MOST_TITLE_LINES + 2])
    first = _most_plausible(start, path, labelled, has_ending)
    if first is None or (path_column and first.column(path_column) != first.path_column):
        first = _most_plausible(start, path, labelled, lambda cell: has_ending(cell) or files.exists(cell)) or first
    if first is None:
        raise InputError(
            f"{path} does not start with rows of an image's path and its label, such as cats/1.jpg,cat. Names "
            f"without an ending are looked for in {files.root}: see data.root."
        )
    column = _path_column(first, files) if path_column is None else first.column(path_column)
    first_line = first.rows.first.line
    hidden = []  # the lines of comments that name a file

    def rows() -> Iterator[Row]:
        for row, is_comment, _ in _lines(text, first.separator, path):
            if any("\n" in cell for cell in row.cells):
                _refuse_swallowed_rows(first, row, files)
            if is_comment and has_ending(row.cell(column)):
                hidden.append(str(row.line))
            elif not is_comment and row.line >= first_line:
                yield row

    table = replace(first, path_column=column, rows=Rows(counted(rows(), f"reading {path.name}", "rows")))
    notes = list(first.notes)
    if hidden:
        notes.insert(
            0, f"{path}: passed over as comments: line {some_of(hidden)}. Put a label that starts with # in quotes."
        )
    return replace(table, notes=tuple(notes))


def _most_plausible(text: str, path: Path, labelled: bool, is_file: IsFile) -> Table | None:
    """Returns the table in the start of a file, under the separator that fits it best."""
    tables = [_table_start(text, separator, path, 2, is_file) for separator in _SEPARATORS]
    found = [table for table in tables if table]
    if not labelled and all(table.separator == " " and table.path_column for table in found):  # spaces within names
        return _table_start(text, "\t", path, 1, is_file)

    def plausibility(table: Table) -> tuple[int, int]:
        """Counts the rows in which a file's name is split off. A wrong separator does that only here and there."""
        split = sum(len(row.cells) > 1 and is_file(row.cell(table.path_column)) for row in table.rows)
        return split, -table.rows.first.line

    return max(found, key=plausibility, default=None)


def _table_start(text: str, separator: str, path: Path, least_cells: int, is_file: IsFile) -> Table | None:
    """Returns the table that starts at the first cell which names a file. The row above that is its header."""
    every = list(_lines(text, separator, path))
    lines = [line for line in every if not line.is_comment]
    rows = [line.row for line in lines]
    for position, row in enumerate(rows):
        column = next((column for column, cell in enumerate(row.cells) if is_file(cell)), None)
        if column is None or len(row.cells) < least_cells:
            continue
        while position and _is_like_a_row(rows[position - 1], rows[position:], column, is_file):
            position -= 1
        header = rows[position - 1].cells if position else _commented_header(every, row, separator)
        header = [unicodedata.normalize("NFC", cell) for cell in header]
        if position and header and _lacks_the_row_names(lines[position - 1], rows[position:], column):
            header = ["", *header]
        elif sum(map(bool, header)) < least_cells:  # a title
            header = []
        titles = [str(title.line) for title in rows[: max(0, position - bool(header))]]
        notes = (f"{path}: passed over as titles: line {some_of(titles)}",) if titles else ()
        return Table(path, separator, header, column, Rows(rows[position:]), notes)
    return None


def _is_like_a_row(above: Row, rows: list[Row], column: int, is_file: IsFile) -> bool:
    """Returns whether the line above the table is a faulty row and no title: without a label, or with a typo."""
    if is_file(above.cells[0]):
        return True
    if len(above.cells) != len(rows[0].cells) or len(above.cells) < 2:
        return False
    own = above.cell(column)
    below = rows[0].cell(column)
    if "/" in below and own.startswith(below.partition("/")[0] + "/") and below.partition("/")[0]:
        return True
    others = [other for other in range(len(above.cells)) if other != column]
    if _PATH_HEADER.fullmatch(plain(own)) or len(others) > 1:
        return False
    label = above.cells[others[0]]
    return bool(label) and any(label == row.cell(others[0]) for row in rows)


def _lacks_the_row_names(header: _Line, rows: list[Row], column: int) -> bool:
    """Returns whether the header has no title for a first column of row names, as R writes it."""
    titles = [plain(cell) for cell in header.row.cells]
    if len(rows[0].cells) != len(titles) + 1:
        return False
    if column:
        return rows[0].cells[0].isdecimal() or bool(_PATH_HEADER.fullmatch(titles[column - 1]))
    is_regular = all(len(row.cells) == len(titles) + 1 for row in rows[:-1]) and any(row.cells[-1] for row in rows)
    return header.is_quoted and is_regular and not _PATH_HEADER.fullmatch(titles[0])


def _commented_header(every: list[_Line], first: Row, separator: str) -> list[str]:
    """Returns a header that starts with #, as NumPy's do, or an empty list if there is none."""
    above = [line.row.cells for line in every if line.row.line < first.line][-1:]
    if separator == " " or not above or len(above[0]) != len(first.cells) or any(map(has_ending, above[0])):
        return []
    return [above[0][0].lstrip("# "), *above[0][1:]]


def _path_column(table: Table, files: ListedFiles) -> int:
    """Returns the column of the images. If several name files, their titles decide."""
    row = next(row for row in table.rows if row.cell(table.path_column))
    columns = [column for column, cell in enumerate(row.cells) if has_ending(cell)]
    if not columns:
        columns = [column for column, cell in enumerate(row.cells) if files.exists(cell)]
    if len(columns) > 1 and table.header:
        titles = {column: plain(table.name_of(column)) for column in columns}
        named = [column for column in columns if column < len(table.header) and table.header[column]] or columns
        columns = [column for column in named if not _NO_IMAGE.search(titles[column])] or named
        columns = [column for column in columns if _PATH_HEADER.fullmatch(titles[column])] or columns
    if len(columns) > 1 and not has_ending(row.cells[columns[0]]):
        choices = some_of([table.name_of(column) for column in columns])
        raise table.error(row, f"several columns could name the files ({choices}). Name one in data.columns.path.")
    return columns[0] if columns else table.path_column


def _refuse_swallowed_rows(table: Table, row: Row, files: ListedFiles) -> None:
    """Refuses a cell of several lines if one of them looks like a row of its own."""
    later = [line.split(table.separator) for cell in row.cells for line in cell.split("\n")[1:]]
    named = [cells[table.path_column].strip(' "') for cells in later if len(cells) > table.path_column]
    if any(has_ending(name) or files.exists(name) for name in named):
        raise table.error(row, "a quote opens here and does not close, so the next rows would be lost in this cell")


def _lines(text: str, separator: str, path: Path) -> Iterator[_Line]:
    """Yields the rows that are not empty, comments included."""
    raw: list[str] = []  # the lines of the row that is being read

    def source() -> Iterator[str]:
        for found in re.finditer(r"[^\n]*\n|[^\n]+", text):
            raw.append(found[0])
            yield found[0]

    reader = csv.reader(source(), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for read in reader:
            cells = [cell.strip().strip("\u200b\ufeff") for cell in read]
            is_quoted = raw[0].startswith('"')
            if any(cells):
                is_marked = cells[0].startswith("#") and not is_quoted and not has_ending(cells[0])
                is_colour = is_marked and len(cells) > 1 and bool(_COLOUR.fullmatch(cells[0]))
                yield _Line(Row(line, cells), is_marked and not is_colour, is_quoted)
            line = reader.line_num + 1
            raw.clear()
    except csv.Error as error:
        cause = "a quote opens here and does not close" if len(raw) > 1 else error
        raise InputError(f"{path}:{line}: {cause}") from None
