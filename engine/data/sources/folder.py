"""Folders with one subfolder a class."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ....models.checkpoint import SplitRecord
from ....models.errors import InputError, some_of
from ...config import DataConfig
from ...text_files import decode
from ..class_checks import check_folder_classes
from ..fields import Fields
from ..splits import Files, Splits, class_list
from .index_cache import CachedArrays, Index, as_array
from .indexing_progress import counted
from .parting import splits_of
from .source import Request, Source
from .split_names import TRAINING_NAMES, VALIDATION_NAMES, folder_named, split_in, splits_among
from .file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Walk, files_under, is_litter, subfolders, suffixes_for

_WORTH_CACHING = 10_000
_NAMED_AS_A_MASK = re.compile(rb"/masks?/|_mask(_\d+)?\.", re.IGNORECASE)


class ImageFolder(Source):
    suffixes: tuple[str, ...] = IMAGE_SUFFIXES

    def open(self, request: Request) -> Splits:
        request.require_paths()
        find = index_folders if request.fields else index_unlabelled
        index = request.world.on_first_rank(lambda: find(request.data, self.suffixes, request.settled))
        splits = splits_of(index, request.data.val_fraction, request.world, may_repeat=False)
        return replace(splits, groups_rows=request.settled is None or request.settled.groups_rows)

    def check(self, splits: Splits, data: DataConfig, fields: Fields) -> None:
        if fields.main.is_one_of_names:
            check_folder_classes(splits, data)


class VideoFolder(ImageFolder):
    is_video = True
    suffixes = VIDEO_SUFFIXES


def index_folders(data: DataConfig, suffixes: tuple[str, ...], settled: SplitRecord | None) -> Index:
    """The training and validation files, and one class list for both."""
    if data.root is None and data.train is None:
        raise InputError(f"data.source {data.source} needs data.root, a folder with one subfolder a class")
    folders = _possible_splits(data, settled)
    train, val, notes = _split_folders(data, folders)
    first = train or val
    assert first is not None
    found = subfolders(first)
    if not found:
        raise InputError(f"{first} has no class folders: expected one subfolder of files a class")
    named = {split_in(name) for name in found}
    if (
        not data.classes
        and settled is None
        and None not in named
        and named & {*TRAINING_NAMES}
        and named & {*VALIDATION_NAMES}
    ):
        raise InputError(
            f"{first} holds {some_of(sorted(found))}, which look like splits. Name them in data.train and data.val, "
            "or list them in data.classes."
        )
    classes = class_list(map(_class_name, found), data.classes)
    train_files = val_files = None
    if train is not None:
        train_files, walk = _index(train, classes, suffixes)
        filled = {classes[label] for label in np.unique(train_files.labels)}
        if empty := [name for name in found if _class_name(name) not in filled]:
            others = f" Passed over: {walk.listing()}." if walk.passed_over else ""
            raise InputError(f"in {train}, no usable file is in the class {some_of(empty)}. Fill or remove it.{others}")
        notes += walk.notes(train)
        if masks := len(_NAMED_AS_A_MASK.findall(train_files.names)):
            notes.append(f"{masks:,} files in {train} are named like masks, and are trained on as images")
    if val is not None:
        val_files, walk = _index(val, classes, suffixes)
        if not len(val_files):
            raise InputError(f"{val} has no files in class folders")
        notes += walk.notes(val)
    return Index(train_files, val_files, classes, (str(train), str(val)), notes, folders)


def index_unlabelled(data: DataConfig, suffixes: tuple[str, ...], settled: SplitRecord | None) -> Index:
    """All files at any depth: of the two splits if there are such folders, or else of the root."""
    if data.root is None and data.train is None:
        raise InputError(f"data.source {data.source} needs data.root, a folder of files")
    root, notes = Path(data.root or ".").expanduser(), []
    folders = _possible_splits(data, settled)

    def named(names: tuple[str, ...]) -> Path | None:
        found = folder_named(root, names)
        return found if found and found.name.lower() in folders else None

    train = root / data.train if data.train else named(TRAINING_NAMES)
    val = root / data.val if data.val else named(VALIDATION_NAMES) if train else None

    def index(folder: Path, apart: Path | None = None) -> Files:
        subfolders(folder)  # which names a missing one
        names = counted(files_under(folder, suffixes_for(folder, suffixes), walk := Walk()), f"indexing {folder.name}")
        files = Files.of(folder, ((name, 0) for name in names if not (apart and (folder / name).is_relative_to(apart))))
        if not len(files):
            raise InputError(f"{folder} holds no files that end in {', '.join(suffixes)}")
        notes.extend(walk.notes(folder))
        return files

    return Index(
        index(train or root, apart=val), index(val) if val else None, [], (str(train or root), str(val)), notes, folders
    )


def _possible_splits(data: DataConfig, settled: SplitRecord | None) -> list[str]:
    """Returns the root's subfolders that may be splits, in lower case. A run knows only those that it began with."""
    if settled is not None and settled.folders is not None:
        return settled.folders
    return [name.lower() for name in subfolders(Path(data.root or ".").expanduser()) if split_in(name)]


def _split_folders(data: DataConfig, folders: list[str]) -> tuple[Path | None, Path | None, list[str]]:
    root = Path(data.root or ".").expanduser()
    below = subfolders(root)
    named = splits_among([name for name in below if name.lower() in folders])
    # A split has class folders. A folder of files that is called "train" is a class of vehicles.
    parts = {split: root / name for split, name in named.items() if subfolders(root / name)}
    train = root / data.train if data.train else next((parts[n] for n in TRAINING_NAMES if n in parts), None)
    val = root / data.val if data.val else next((parts[name] for name in VALIDATION_NAMES if name in parts), None)
    if train is None and not data.val and len(below) > len(parts):
        if named.keys() & TRAINING_NAMES and len(named) == len(below):
            raise InputError(f"the splits in {root} have no class folders: expected train/CLASS/FILE")
        return root, None, []
    if train is None and val is None:
        return root, None, []
    unused = [] if data.train else [name for name in sorted(below) if root / name not in (train, val)]
    notes = [f"not used: {some_of(unused)} in {root}"] if unused else []
    return train and _unwrapped(train), val and _unwrapped(val), notes


def _unwrapped(split: Path) -> Path:
    """An archive that is unpacked into a folder of its name gives seg_train/seg_train/CLASS."""
    return split / split.name if subfolders(split) == [split.name] and subfolders(split / split.name) else split


def _index(folder: Path, classes: Sequence[str], suffixes: tuple[str, ...]) -> tuple[Files, Walk]:
    cache = CachedArrays(str(folder.resolve()), classes, suffixes)
    if (stored := cache.load()) is not None:
        times, passed_over = json.loads(stored["walk"].tobytes())
        with suppress(OSError):
            # Adding, removing or renaming a file changes the time of its folder.
            if all(os.stat(path).st_mtime_ns == time for path, time in times.items()):
                files = Files(folder, stored["names"].tobytes(), stored["ends"], stored["labels"])
                return files, Walk(passed_over=Counter(passed_over))

    names, labels = sorted(subfolders(folder)), {name: label for label, name in enumerate(classes)}
    if strangers := [name for name in names if _class_name(name) not in labels]:
        raise InputError(
            f"{folder} has classes that are not in the class list: {some_of(strangers)}. See data.classes."
        )
    walk = Walk(folder.resolve(), {str(folder.resolve()): folder.stat().st_mtime_ns})
    with os.scandir(folder) as scan:
        loose = sum(e.name.lower().endswith(suffixes) and not is_litter(e.name) and not e.is_dir() for e in scan)
    if loose:
        walk.passed_over["outside the class folders"] = loose
    suffixes = suffixes_for(folder, suffixes)
    entries = (
        (f"{name}/{path}", label)
        for name, label in ((name, labels[_class_name(name)]) for name in names)
        for path in files_under(folder / name, suffixes, walk)
    )
    files = Files.of(folder, counted(entries, f"indexing {folder.name}"))
    if len(files) >= _WORTH_CACHING:
        noticed = as_array(json.dumps([walk.times, walk.passed_over]).encode())
        cache.save({"names": as_array(files.names), "walk": noticed, "ends": files.ends, "labels": files.labels})
    return files, walk


def _class_name(folder: str) -> str:
    # macOS stores accents as separate characters, and an archive from Windows may not hold UTF-8.
    return folder if folder.isascii() else unicodedata.normalize("NFC", decode(os.fsencode(folder)))
