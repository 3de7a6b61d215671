"""The sources `folder` and `video`: a folder with one subfolder per class, or any files for a task without labels."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ...text_files import decode
from ..class_checks import check_folder_classes
from ..fields import Fields
from ..splits import Files, Splits, class_list
from .file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Walk, files_under, is_litter, subfolders, suffixes_for
from .index_cache import CachedArrays, as_array, json_as_array
from .indexing_progress import counted
from .source import Request, Source
from .split_names import SCORED_NAMES, TRAINING_NAMES, folder_named, split_in, splits_among, unused_note

_WORTH_CACHING = 10_000  # files
_NAMED_AS_A_MASK = re.compile(rb"/masks?/|_mask(_\d+)?\.", re.IGNORECASE)


class ImageFolder(Source):
    has_split_paths = True
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES

    def open(self, request: Request) -> Splits:
        request.require_paths()
        if request.data.root is None and request.data.train is None:
            expected = "with one subfolder a class" if request.fields else "of files"
            raise InputError(f"data.source {self.name} needs data.root, a folder {expected}")
        open_folders = _open_with_classes if request.fields else _open_without_labels
        return request.on_first_rank(partial(open_folders, request, self.suffixes))

    def check(self, splits: Splits, data: DataConfig, fields: Fields) -> None:
        if fields.main.is_one_of_names:
            check_folder_classes(splits, data)


class VideoFolder(ImageFolder):
    is_video = True
    suffixes = VIDEO_SUFFIXES


def _open_with_classes(request: Request, suffixes: tuple[str, ...]) -> Splits:
    """Returns the files in class folders, with one class list for both splits."""
    possible_splits = _possible_splits(request)
    train_folder, val_folder, notes = _split_folders(request, possible_splits)
    first_folder = train_folder or val_folder
    assert first_folder is not None
    class_folders = _class_folders(first_folder, request)
    classes = class_list(map(_class_name, class_folders), request.data.classes)

    train = Files.of(Path(), [])  # data that is only to be scored may have no training split
    if train_folder is not None:
        train, walk = _index_classes(train_folder, classes, suffixes)
        filled = {classes[label] for label in np.unique(train.labels)}
        empty = [name for name in class_folders if _class_name(name) not in filled]
        if empty:
            others = f" Passed over: {walk.listing()}." if walk.passed_over else ""
            raise InputError(
                f"in {train_folder}, no usable file is in the class {some_of(empty)}. Fill or remove it.{others}"
            )
        notes += walk.notes(train_folder)
        mask_count = len(_NAMED_AS_A_MASK.findall(train.names))
        if mask_count:
            notes.append(f"{mask_count:,} files in {train_folder} are named like masks, and are trained on as images")

    val = None
    if val_folder is not None:
        val, walk = _index_classes(val_folder, classes, suffixes)
        if not len(val):
            raise InputError(f"{val_folder} has no files in class folders")
        notes += walk.notes(val_folder)
    splits = request.split(train, val, classes, (str(train_folder), str(val_folder)))
    return replace(splits, notes=notes, folders=possible_splits)


def _open_without_labels(request: Request, suffixes: tuple[str, ...]) -> Splits:
    """Returns all files at any depth: of the two splits if there are such folders, or else of the root."""
    data = request.data
    root = request.root
    possible_splits = _possible_splits(request)
    notes = []

    def split_folder(names: tuple[str, ...]) -> Path | None:
        folder = folder_named(root, names)
        return folder if folder and folder.name.lower() in possible_splits else None

    def index(folder: Path, excluded: Path | None = None) -> Files:
        subfolders(folder)  # raises if the folder is missing
        walk = Walk()
        names = counted(files_under(folder, suffixes_for(folder, suffixes), walk), f"indexing {folder.name}")
        if excluded is not None:
            names = (name for name in names if not (folder / name).is_relative_to(excluded))
        files = Files.of(folder, ((name, 0) for name in names))
        if not len(files):
            raise InputError(f"{folder} holds no files that end in {', '.join(suffixes)}")
        notes.extend(walk.notes(folder))
        return files

    train_folder = root / data.train if data.train else split_folder(TRAINING_NAMES)
    val_folder = None
    if data.val:
        val_folder = root / data.val
    elif train_folder:
        val_folder = split_folder(request.val_names)
    if train_folder is None and request.settled is None:
        _refuse_scored_folders(root, [name for name in subfolders(root) if root / name != val_folder])
    train_folder = train_folder or root
    train = index(train_folder, excluded=val_folder)
    val = index(val_folder) if val_folder else None
    splits = request.split(train, val, [], (str(train_folder), str(val_folder)))
    return replace(splits, notes=notes, folders=possible_splits)


def _possible_splits(request: Request) -> list[str]:
    """Returns the root's subfolders that may be splits, in lower case. A run knows only those that it began with."""
    if request.settled is not None and request.settled.folders is not None:
        return request.settled.folders
    return [name.lower() for name in subfolders(request.root) if split_in(name)]


def _split_folders(request: Request, possible_splits: list[str]) -> tuple[Path | None, Path | None, list[str]]:
    """Returns the training folder, the validation folder, and notes for the user."""
    data = request.data
    root = request.root
    below = subfolders(root)
    named = splits_among([name for name in below if name.lower() in possible_splits])
    # A split has class folders. A folder of files that is called "train" is a class of vehicles.
    splits = {split: root / name for split, name in named.items() if subfolders(root / name)}

    def folder_of(given: str | None, names: tuple[str, ...]) -> Path | None:
        if given:
            return root / given
        return next((splits[name] for name in names if name in splits), None)

    train = folder_of(data.train, TRAINING_NAMES)
    val = folder_of(data.val, request.val_names)
    has_classes = len(below) > len(splits)
    if train is None and has_classes and not data.val:
        if named.keys() & TRAINING_NAMES and len(named) == len(below):
            raise InputError(f"the splits in {root} have no class folders: expected train/CLASS/FILE")
        return root, None, []
    is_val_elsewhere = val is not None and not val.resolve().is_relative_to(root.resolve())
    if train is None and has_classes and data.root and is_val_elsewhere:
        return root, val, []
    if train is None and val is None:
        if splits:
            raise InputError(f"{root} holds only {some_of(sorted(below))}. Name the folder to train on in data.train.")
        return root, None, []
    unused = [] if data.train else [name for name in sorted(below) if root / name not in (train, val)]
    notes = [unused_note(unused, root)] if unused else []
    return train and _unwrapped(train), val and _unwrapped(val), notes


def _unwrapped(split: Path) -> Path:
    """Returns the inner folder of seg_train/seg_train/CLASS, as unpacking an archive leaves it, or else `split`."""
    inner = split / split.name
    return inner if subfolders(split) == [split.name] and subfolders(inner) else split


def _class_folders(folder: Path, request: Request) -> list[str]:
    """Returns the names of a split's subfolders, or raises InputError if they are no classes."""
    names = subfolders(folder)
    if not names:
        raise InputError(f"{folder} has no class folders: expected one subfolder of files a class")
    if not request.data.classes and request.settled is None:
        splits = {split_in(name) for name in names}
        if None not in splits and splits & {*TRAINING_NAMES} and splits & {*SCORED_NAMES}:
            raise InputError(
                f"{folder} holds {some_of(sorted(names))}, which look like splits. Name them in data.train and "
                "data.val, or list them in data.classes."
            )
        _refuse_scored_folders(folder, names)
    return names


def _refuse_scored_folders(parent: Path, names: list[str]) -> None:
    """Refuses to train on a folder that is called val or test, as one among others."""
    scored = sorted(name for name in names if name.lower() in SCORED_NAMES)
    if scored and len(scored) < len(names):
        raise InputError(
            f"{parent / scored[0]} is named like a split, and would be trained on with the folders beside it. Move "
            "it away, or name the folder to train on in data.train. If it is a class, list all in data.classes."
        )


def _index_classes(folder: Path, classes: Sequence[str], suffixes: tuple[str, ...]) -> tuple[Files, Walk]:
    """Returns the files in a split's class folders, from the cache if no folder has changed."""
    cache = CachedArrays(str(folder.resolve()), classes, suffixes)
    stored = cache.load()
    if stored is not None:
        times, passed_over = json.loads(stored["walk"].tobytes())
        with suppress(OSError):
            # Adding, removing or renaming a file changes the time of its folder.
            if all(os.stat(path).st_mtime_ns == time for path, time in times.items()):
                files = Files(folder, stored["names"].tobytes(), stored["ends"], stored["labels"])
                return files, Walk(passed_over=Counter(passed_over))

    files, walk = _scan_classes(folder, classes, suffixes)
    if len(files) >= _WORTH_CACHING:
        noticed = json_as_array([walk.times, walk.passed_over])
        cache.save({"names": as_array(files.names), "walk": noticed, "ends": files.ends, "labels": files.labels})
    return files, walk


def _scan_classes(folder: Path, classes: Sequence[str], suffixes: tuple[str, ...]) -> tuple[Files, Walk]:
    class_folders = sorted(subfolders(folder))
    labels = {name: label for label, name in enumerate(classes)}
    unknown = [name for name in class_folders if _class_name(name) not in labels]
    if unknown:
        raise InputError(f"{folder} has classes that are not in the class list: {some_of(unknown)}. See data.classes.")
    walk = Walk(folder.resolve(), {str(folder.resolve()): folder.stat().st_mtime_ns})
    with os.scandir(folder) as scan:
        for entry in scan:
            if entry.name.lower().endswith(suffixes) and not is_litter(entry.name) and not entry.is_dir():
                walk.passed_over["outside the class folders"] += 1
    suffixes = suffixes_for(folder, suffixes)

    def entries() -> Iterator[tuple[str, int]]:
        for name in class_folders:
            label = labels[_class_name(name)]
            for path in files_under(folder / name, suffixes, walk):
                yield f"{name}/{path}", label

    return Files.of(folder, counted(entries(), f"indexing {folder.name}")), walk


def _class_name(folder: str) -> str:
    # macOS stores accents as separate characters, and an archive from Windows may not hold UTF-8.
    return folder if folder.isascii() else unicodedata.normalize("NFC", decode(os.fsencode(folder)))
