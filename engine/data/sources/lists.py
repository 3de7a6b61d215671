"""CSV and TSV lists of files and their labels."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....models.errors import InputError
from ...config import DataConfig
from ..labels import LabelKind
from ..splits import Files
from .list_classes import ListLabels, read_classes
from .list_numbers import read_numbers
from .list_tags import read_tags
from .tables import Table, read_table

_READERS = {"class": read_classes, "tags": read_tags, "numbers": read_numbers}


class Index(NamedTuple):
    train: Files | None
    val: Files | None
    classes: list[str]
    notes: Sequence[str] = ()


def index_lists(data: DataConfig, kind: LabelKind, trained_on: list[str]) -> Index:
    """Lists are looked for in data.root, if set. Their paths start at data.root, or else at the list's own folder."""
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
    tables = [read_table(path, data.columns.path, labelled=kind != "none") for path in paths]
    if kind == "numbers" and not data.columns.label and trained_on and set(trained_on) <= set(tables[0].header):
        data = data.model_copy(update={"classes": trained_on})  # which picks these columns
    if kind == "none":
        found = ListLabels([np.zeros(len(table.rows), dtype=np.int32) for table in tables], [], [])
    else:
        found = _READERS[kind](tables, data)
    files = [
        replace(_files(table, root or table.path.parent, data.skip_damaged), labels=labels)
        for table, labels in zip(tables, found.labels, strict=True)
    ]
    notes = [*found.notes, *(note for table in tables for note in table.notes)]
    return Index(files[0], files[1] if val is not None else None, found.names, notes)


def _files(table: Table, root: Path, allow_missing: bool) -> Files:
    names = []
    for row in table.rows:
        name = table.file_of(row)
        if not os.path.isfile(os.path.join(root, name)):
            spellings = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
            present = [spelling for spelling in spellings if (root / spelling).is_file()]
            if not present and not allow_missing:
                raise table.error(row, f"{root / name} does not exist")
            name = present[0] if present else name
        names.append((name, 0))
    return Files.of(root, names)


def _locate(path: Path, root: Path | None) -> Path:
    return root / path if root is not None and ((root / path).exists() or not path.exists()) else path
