"""CSV and TSV lists of files and their labels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ..class_checks import check_column_classes
from ..fields import Fields
from ..splits import Files, Splits
from .index_cache import Index
from .indexing_progress import counted
from .lists.classes import ListLabels, read_classes
from .lists.files import ListedFiles
from .lists.numbers import read_numbers
from .lists.tags import read_tags
from .parting import splits_of
from .source import Request, Source
from .split_names import SPLIT_FLAGS, TRAINING_NAMES, VALIDATION_NAMES
from .lists.dialect import read_table
from .lists.rows import Table

_READERS = {"class": read_classes, "tags": read_tags, "numbers": read_numbers}
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset", "phase", "usage")
_MOST_SPLITS = 10


class FileList(Source):
    fields = ("class", "tags", "numbers")
    has_columns = True

    def open(self, request: Request) -> Splits:
        request.require_paths()
        index = request.world.on_first_rank(lambda: index_lists(request.data, request.fields, request.names))
        groups_rows = request.settled is None or request.settled.groups_rows
        splits = splits_of(index, request.data.val_fraction, request.world, may_repeat=groups_rows)
        return replace(splits, groups_rows=groups_rows)

    def check(self, splits: Splits, data: DataConfig, fields: Fields) -> None:
        if fields.main.is_one_of_names:
            check_column_classes(splits, data)

    def as_recorded(self, data: DataConfig, recorded: dict[str, Any]) -> DataConfig | None:
        if super().as_recorded(data, recorded) is None:
            return None
        if data.columns.split is not None:
            return data
        columns = data.columns.model_copy(update={"split": recorded.get("columns", {}).get("split")})
        return data.model_copy(update={"columns": columns})


def index_lists(data: DataConfig, fields: Fields, trained_on: list[str]) -> Index:
    """Lists are looked for in data.root, if set. Their paths start at data.root, or else at the list's own folder."""
    kind = fields.main.name
    root = Path(data.root).expanduser() if data.root else None
    train, val = data.train, data.val
    if train is None and root is not None and root.is_file():
        train, root = root, None
    elif train is None and root is not None and root.is_dir():
        lists = {path.stem.lower(): path.name for path in root.iterdir() if path.suffix.lower() in (".csv", ".tsv")}
        train, val = lists.get("train"), val or lists.get("val")
    if train is None:
        raise InputError("data.source list needs data.train, a CSV or TSV file of path and label")
    paths = [_locate(Path(name).expanduser(), root) for name in (train, val) if name is not None]
    disks = {path: ListedFiles(root or path.parent) for path in paths}
    tables = [read_table(path, disks[path], data.columns.path, labelled=kind != "none") for path in paths]
    notes, origins = [note for table in tables for note in table.notes], [str(path) for path in paths]
    if data.columns.split != "none":
        tables, origins = _by_split_column(tables, data.columns.split, notes)
    found = read_labels_in(tables, data, kind, trained_on)
    files = [
        replace(Files.of(disk.root, _names(table, disk, data.skip_damaged)), labels=labels, key=fields.main.key)
        for table, labels in zip(tables, found.labels, strict=True)
        for disk in [disks[table.path]]
    ]
    return Index(files[0], files[1] if files[1:] else None, found.names, (origins[0], origins[-1]), notes + found.notes)


def read_labels_in(tables: list[Table], data: DataConfig, kind: str, trained_on: list[str]) -> ListLabels:
    if kind == "none":
        return ListLabels([np.zeros(len(table.rows), dtype=np.int32) for table in tables], [], [])
    if kind == "numbers" and not data.columns.label and trained_on and set(trained_on) <= set(tables[0].header):
        data = data.model_copy(update={"classes": trained_on})  # which picks these columns
    return _READERS[kind](tables, data)


def _by_split_column(tables: list[Table], named: str | None, notes: list[str]) -> tuple[list[Table], list[str]]:
    """The tables to train and validate on, and where each is from. Only the first list is divided."""
    table, origins = tables[0], [str(table.path) for table in tables]
    column = table.column(named) if named else table.column_called(_SPLIT_HEADERS)
    if column is None or column == table.path_column:
        notes += [_not_divided_by(title) for title in table.header if title.lower() in SPLIT_FLAGS]
        return tables, origins
    counts, title = Counter(row.cell(column).lower() for row in table.rows), table.name_of(column)
    if strangers := counts.keys() - {*TRAINING_NAMES, *VALIDATION_NAMES}:
        if named or (title.lower() == "split" and counts.keys() & TRAINING_NAMES):
            row = next(row for row in table.rows if row.cell(column).lower() in strangers)
            problem = f"{title} is '{row.cell(column)}', and should be train, val or test"
            raise table.error(row, f"{problem}. To ignore this column, set data.columns.split=none.")
        if 1 < len(counts) <= _MOST_SPLITS:
            notes.append(_not_divided_by(title))
        return tables, origins
    tables = [replace(one, split_column=one.column(title)) if title in one.header else one for one in tables]
    table = replace(table, split_column=column)
    if not counts.keys() & TRAINING_NAMES:  # a list that is only to be scored
        return [table, *tables[1:]], origins

    def rows_of(splits: tuple[str, ...]) -> tuple[Table, str]:
        present = [split for split in splits if counts.pop(split, 0)]
        kept = table.where(row.cell(column).lower() in splits for row in table.rows)
        return kept, f"the rows of {table.path} whose {title} is {' or '.join(present)}"

    parts = [rows_of(TRAINING_NAMES)]
    if tables[1:] and tables[1].path != table.path:
        parts.append((tables[1], origins[1]))
    elif split := next((split for split in VALIDATION_NAMES if split in counts), None):
        parts.append(rows_of((split,)))
    if counts:
        notes.append(f"not used: {some_of([f'{count:,} rows whose {title} is {n}' for n, count in counts.items()])}")
    return [part for part, _ in parts], [origin for _, origin in parts]


def _not_divided_by(title: str) -> str:
    return f"{title} does not divide the list, and all rows are used. A column called split, of train and val, would"


def _names(table: Table, disk: ListedFiles, allow_missing: bool) -> Iterator[tuple[str, int]]:
    for row in counted(table.rows, f"finding the files of {table.path.name}", total=len(table.rows)):
        name = table.file_of(row)
        found = disk.find(name)
        if found is None and not allow_missing:
            raise table.error(row, f"{disk.root / name} does not exist")
        yield found or name, 0


def _locate(path: Path, root: Path | None) -> Path:
    return root / path if root is not None and ((root / path).exists() or not path.exists()) else path
