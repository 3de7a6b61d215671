"""The source `list`: CSV, TSV or Parquet files with a row for each image."""

import glob
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ....models.errors import InputError
from ...config import DataConfig
from ..class_checks import check_column_classes
from ..fields import Fields
from ..splits import Files, Splits
from ..unsettled import Unsettled
from . import lists
from .indexing_progress import share_out_counted
from .source import Request, Source
from .split_names import TRAINING_NAMES, split_in

_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
_PARQUET = ("*.parquet", "*/*.parquet")  # Hugging Face keeps them in a folder below the data set's


class FileList(Source):
    fields = ("class", "tags", "numbers", "text")
    has_split_paths = True
    has_columns = True
    patterns = ("images",)

    def open(self, request: Request) -> Splits:
        request.require_paths()
        paths, root, embedded = request.on_first_rank(partial(_find_lists, request))
        if embedded is not None:
            # The ranks share the work. A node with a cache of its own then does what is missing there.
            unpack = partial(lists.unpack, column=embedded)
            every = [path for split in paths for path in split]
            share_out_counted(request.world, unpack, every, "unpacking", "files")
            request.world.share_out(partial(_unpack_on_each_node, unpack, every), range(request.world.size))
        return request.on_first_rank(partial(_open_lists, request, paths, root, embedded is not None))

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

    def keys_for(self, path: str) -> dict[str, Any] | None:
        is_folder = Path(path).is_dir() and any(Path(path).glob(_PARQUET[0]))
        return {} if is_folder or path.endswith(".parquet") else None


def _unpack_on_each_node(unpack: Callable[[Path], object], paths: list[Path], _rank: int) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for path in paths:
            unpack(path)


def _open_lists(request: Request, paths: list[list[Path]], root: Path | None, is_embedded: bool) -> Splits:
    data = request.data
    finders = {own[0]: lists.ListedFiles(root or own[0].parent, data.images) for own in paths}
    parts = []
    for own in paths:
        if lists.is_parquet(own[0]):
            table = lists.read_parquet(own, finders[own[0]], data)
        else:
            table = lists.read_csv(own[0], finders[own[0]], data, labelled=bool(request.fields))
        parts.append(lists.Part(table, str(own[0]) + (f" and {len(own) - 1:,} more" if len(own) > 1 else "")))
    notes = [note for part in parts for note in part.table.notes]
    parts = lists.divide_by_split_column(parts, request, notes)
    tables = [part.table for part in parts]

    files: list[Files] = []
    for table in tables:
        if is_embedded:
            files.append(lists.embedded_images(table, next(own for own in paths if own[0] == table.path)))
        else:
            files.append(finders[table.path].files_of(table, data.skip_damaged))
    text_field = request.find("text")
    if text_field is not None:
        has_labels = request.fields.main.has_names
        texts = [lists.read_texts(table, request.column_of(text_field), has_labels) for table in tables]
        files = [replace(own, columns={text_field.key: text}) for own, text in zip(files, texts, strict=True)]
        tables = [table.without(text.column) for table, text in zip(tables, texts, strict=True)]
        notes.append(f"text from {tables[0].name_of(texts[0].column)}")
    splits = lists.labelled_splits(tables, files, request, [part.origin for part in parts])
    return replace(splits, notes=notes + splits.notes)


def _find_lists(request: Request) -> tuple[list[list[Path]], Path | None, str | None]:
    """Returns each split's files, the folder at which their paths start, and any column with the images inside."""
    data = request.data
    root = Path(data.root).expanduser() if data.root else None
    train = [] if data.train is None else _locate(data.train, root)
    val = [] if data.val is None else _locate(data.val, root)
    if not train and root is not None and not root.is_dir():
        train = _locate(root, None)
        root = None
    elif not train and root is not None:
        named = _lists_by_split(root)
        train = next((named[split] for split in TRAINING_NAMES if split in named), [])
        names = request.val_names
        if request.settled is not None and not request.settled.is_strict and "val" in names:
            names = ("val",)  # that run passed over lists of other names
        val = val or next((named[split] for split in names if split in named), [])
    others = [] if train or root is None else sorted(one.name for one in root.iterdir() if one.suffix in _LIST_SUFFIXES)
    if others:
        raise Unsettled(f"no list in {root} is called train.", [{"train": name} for name in others])
    if not train:
        raise InputError("data.source list needs data.train: a CSV, TSV or Parquet file of images and labels")
    embedded = lists.embedded_column(train[0], data.columns.path) if lists.is_parquet(train[0]) else None
    return [train, val] if val else [train], root, embedded


def _lists_by_split(root: Path) -> dict[str | None, list[Path]]:
    """Returns a folder's text files that are named as a split, or else its Parquet files that are named after one."""
    found: dict[str | None, list[Path]] = {}
    for path in sorted(root.iterdir()):
        if path.suffix.lower() in (".csv", ".tsv") and split_in(path.stem) == path.stem.lower():
            found[path.stem.lower()] = [path]
    for pattern in _PARQUET:
        paths = [] if found else sorted(root.glob(pattern))
        for path in paths:
            found.setdefault(split_in(path.name) or split_in(path.parent.name), []).append(path)
    for paths in found.values():
        if paths[0].parent != paths[-1].parent:
            raise InputError(f"{paths[0].parent} and {paths[-1].parent} both hold Parquet files. Set data.root to one.")
    return found


def _locate(given: Any, root: Path | None) -> list[Path]:
    """Returns a list's place below `root`, or where the path itself leads. A wildcard stands for Parquet files."""
    path = Path(given).expanduser()
    places = [path] if root is None else [root / path, path]
    for place in places:
        found = [place] if place.exists() else sorted(map(Path, glob.glob(str(place))))
        if len(found) > 1 and not all(map(lists.is_parquet, found)):
            raise InputError(f"{place} matches several files, which only Parquet files may be")
        if found:
            return found
    raise InputError(f"{places[0]} does not exist")
