"""The source `list`: CSV or TSV files with a row for each image."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ..class_checks import check_column_classes
from ..fields import Fields
from ..splits import Column, Files, Splits, Subset, hold_out, split_by
from .indexing_progress import counted
from .lists import ListedFiles, Table, read_labels, read_table, read_texts
from .source import Request, Source
from .split_names import SPLIT_FLAGS, TRAINING_NAMES, VALIDATION_NAMES

_SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset", "phase", "usage")
_MOST_SPLITS = 10  # a column with more values is not taken for an attempt to name splits


class FileList(Source):
    fields = ("class", "tags", "numbers", "text")
    has_split_paths = True
    has_columns = True

    def open(self, request: Request) -> Splits:
        request.require_paths()
        return request.world.on_first_rank(partial(_open_lists, request))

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


def _open_lists(request: Request) -> Splits:
    data = request.data
    paths, root = _find_lists(data)
    finders = {path: ListedFiles(root or path.parent) for path in paths}
    tables = [read_table(path, finders[path], data.columns.path, labelled=bool(request.fields)) for path in paths]
    notes = [note for table in tables for note in table.notes]
    origins = [str(path) for path in paths]
    if data.columns.split != "none":
        tables, origins = _divide_by_split_column(tables, data.columns.split, notes)

    label_field = request.fields.main
    text_field = request.find("text")
    columns: list[dict[str, Column]] = [{} for _ in tables]
    if text_field is not None:
        texts = [read_texts(table, request.column_of(text_field), label_field.has_names) for table in tables]
        columns = [{text_field.key: text} for text in texts]
        tables = [replace(table, text_column=text.column) for table, text in zip(tables, texts, strict=True)]
        notes.append(f"text from {tables[0].name_of(texts[0].column)}")
    found = read_labels(tables, request)

    files = []
    for table, labels, own_columns in zip(tables, found.labels, columns, strict=True):
        finder = finders[table.path]
        listed = Files.of(finder.root, _file_names(table, finder, data.skip_damaged))
        key = label_field.key if label_field.has_names else listed.key
        files.append(replace(listed, labels=labels, key=key, columns=own_columns))
    train = files[0]
    val = files[1] if len(files) > 1 else None
    splits = replace(request.split(train, val, found.names, origins), notes=notes + found.notes)
    if request.settled is not None and not request.settled.groups_rows:
        return splits
    if val is None:
        return _hold_out_whole_files(splits, train, data.val_fraction)
    return _validate_on_other_files(splits, train, val)


def _find_lists(data: DataConfig) -> tuple[list[Path], Path | None]:
    """Returns the one or two lists, and the folder at which their paths start if it is not their own."""
    root = Path(data.root).expanduser() if data.root else None
    train = data.train
    val = data.val
    if train is None and root is not None and root.is_file():
        train = root
        root = None
    elif train is None and root is not None and root.is_dir():
        lists = {path.stem.lower(): path.name for path in root.iterdir() if path.suffix.lower() in (".csv", ".tsv")}
        train = lists.get("train")
        val = val or lists.get("val")
    if train is None:
        raise InputError("data.source list needs data.train, a CSV or TSV file of path and label")
    return [_locate(Path(name).expanduser(), root) for name in (train, val) if name is not None], root


def _locate(path: Path, root: Path | None) -> Path:
    """Returns a list's place below `root`, unless it exists only where the path itself leads."""
    if root is None or (path.exists() and not (root / path).exists()):
        return path
    return root / path


def _divide_by_split_column(tables: list[Table], named: str | None, notes: list[str]) -> tuple[list[Table], list[str]]:
    """Returns the tables to train and validate on, and where each is from. Only the first list is divided."""
    table = tables[0]
    origins = [str(table.path) for table in tables]
    column = table.column(named) if named else table.column_called(_SPLIT_HEADERS)
    if column is None or column == table.path_column:
        notes += [_not_divided_by(title) for title in table.header if title.lower() in SPLIT_FLAGS]
        return tables, origins
    title = table.name_of(column)
    counts = Counter(row.cell(column).lower() for row in table.rows)
    unknown = counts.keys() - {*TRAINING_NAMES, *VALIDATION_NAMES}
    if unknown:
        if named or (title.lower() == "split" and counts.keys() & TRAINING_NAMES):
            row = next(row for row in table.rows if row.cell(column).lower() in unknown)
            problem = f"{title} is '{row.cell(column)}', and should be train, val or test"
            raise table.error(row, f"{problem}. To ignore this column, set data.columns.split=none.")
        if 1 < len(counts) <= _MOST_SPLITS:
            notes.append(_not_divided_by(title))
        return tables, origins
    tables = [replace(one, split_column=one.column(title)) if title in one.header else one for one in tables]
    table = replace(table, split_column=column)
    if not counts.keys() & TRAINING_NAMES:  # a list that is only to be scored
        return [table, *tables[1:]], origins

    def take_rows(splits: tuple[str, ...]) -> tuple[Table, str]:
        present = [split for split in splits if counts.pop(split, 0)]
        kept = table.where(row.cell(column).lower() in splits for row in table.rows)
        return kept, f"the rows of {table.path} whose {title} is {' or '.join(present)}"

    parts = [take_rows(TRAINING_NAMES)]
    val_split = next((split for split in VALIDATION_NAMES if split in counts), None)
    if len(tables) > 1 and tables[1].path != table.path:
        parts.append((tables[1], origins[1]))
    elif val_split is not None:
        parts.append(take_rows((val_split,)))
    if counts:
        unused = [f"{count:,} rows whose {title} is {split}" for split, count in counts.items()]
        notes.append(f"not used: {some_of(unused)}")
    return [part for part, _ in parts], [origin for _, origin in parts]


def _not_divided_by(title: str) -> str:
    return f"{title} does not divide the list, and all rows are used. A column called split, of train and val, would"


def _file_names(table: Table, finder: ListedFiles, allow_missing: bool) -> Iterator[tuple[str, int]]:
    for row in counted(table.rows, f"finding the files of {table.path.name}", total=len(table.rows)):
        name = table.file_of(row)
        found = finder.find(name)
        if found is None and not allow_missing:
            raise table.error(row, f"{finder.root / name} does not exist")
        yield found or name, 0


def _hold_out_whole_files(splits: Splits, files: Files, fraction: float) -> Splits:
    """Returns splits in which all rows that name one file are on the same side."""
    firsts = _first_occurrences([files])
    distinct = np.flatnonzero(firsts == np.arange(len(files)))
    repeats = len(files) - len(distinct)
    if not repeats:
        return splits
    _, held = hold_out(files, files.labels[distinct], fraction)
    train, val = split_by(files, np.isin(firsts, distinct[held.indices]))
    note = f"{repeats:,} rows name a file again. All rows of a file are in one split"
    return replace(splits, train=train, val=val, notes=[*splits.notes, note])


def _validate_on_other_files(splits: Splits, train: Files, val: Files) -> Splits:
    """Leaves training files out of validation. If no file would be left, it keeps them all, and says so."""
    is_new = _first_occurrences([train, val])[len(train) :] >= len(train)
    if is_new.all():
        return splits
    if not is_new.any():
        note = "every validation file is a training file too, so the scores say nothing of new images"
        return replace(splits, notes=[*splits.notes, note])
    note = f"left out of validation, since they are training files too: {(~is_new).sum():,}"
    return replace(splits, val=Subset(val, np.flatnonzero(is_new)), notes=[*splits.notes, note])


def _first_occurrences(lists: list[Files]) -> np.ndarray:
    """Returns, for each row of the joined lists, the first row that names the same file."""

    def paths() -> Iterator[str]:
        for files in lists:
            root = os.path.realpath(files.root)
            for index in range(len(files)):
                yield os.path.normpath(os.path.join(root, files.name(index)))

    hashes = np.fromiter(map(hash, paths()), np.int64)
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[inverse]
