"""Folders with one subfolder a class."""

import hashlib
import json
import os
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ....models.atomic import replacing
from ....models.errors import InputError, some_of
from ...config import DataConfig
from ..builtin import cache_folder
from ..splits import Files, class_list

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".npy")
_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found")
TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test")
_WORTH_CACHING = 10_000


def index_folders(data: DataConfig, suffixes: tuple[str, ...]) -> tuple[Files | None, Files | None, list[str]]:
    """The training and validation files, and one class list for both."""
    if data.root is None and data.train is None:
        raise InputError(f"data.source {data.source} needs data.root, a folder with one subfolder a class")
    root = Path(data.root or ".").expanduser()
    # A split has class folders. A folder of files that is called "train" is a class of vehicles.
    below = subfolders(root)
    split_names = (*TRAINING_NAMES, *VALIDATION_NAMES)
    parts = {name.lower(): root / name for name in below if name.lower() in split_names and subfolders(root / name)}
    train = root / data.train if data.train else parts.get("train") or parts.get("training")
    val = root / data.val if data.val else next((parts[name] for name in VALIDATION_NAMES if name in parts), None)
    if train is None and not data.val and len(below) > len(parts):
        train, val = root, None
    if (
        train == root
        and any(name.lower() in TRAINING_NAMES for name in below)
        and all(name.lower() in split_names for name in below)
    ):
        raise InputError(f"the splits in {root} have no class folders: expected train/CLASS/FILE")
    found = subfolders(train or val or root)
    classes = class_list(map(_tidy, found), data.classes)
    if not found:
        raise InputError(f"{train or val or root} has no class folders: expected one subfolder of files a class")
    train_files = None if train is None else _index(train, classes, suffixes)
    if train_files is not None:
        counts = np.bincount(train_files.labels, minlength=len(classes))
        if empty := [name for name in found if not counts[classes.index(_tidy(name))]]:
            raise InputError(f"in {train}, no usable file is in the class {some_of(empty)}. Fill or remove it.")
    val_files = None if val is None else _index(val, classes, suffixes)
    if val_files is not None and not len(val_files):
        raise InputError(f"{val} has no files in class folders")
    return train_files, val_files, classes


def index_unlabelled(data: DataConfig, suffixes: tuple[str, ...]) -> tuple[Files, Files | None]:
    """All files at any depth: of the two splits if there are such folders, or else of the root."""
    if data.root is None and data.train is None:
        raise InputError(f"data.source {data.source} needs data.root, a folder of files")
    root = Path(data.root or ".").expanduser()
    train = root / data.train if data.train else folder_named(root, TRAINING_NAMES)
    val = root / data.val if data.val else folder_named(root, VALIDATION_NAMES) if train else None

    def index(folder: Path, apart: Path | None = None) -> Files:
        subfolders(folder)  # which names a missing one
        names = (
            name for name in files_under(folder, suffixes) if not (apart and (folder / name).is_relative_to(apart))
        )
        files = Files.of(folder, ((name, 0) for name in names))
        if not len(files):
            raise InputError(f"{folder} holds no files that end in {', '.join(suffixes)}")
        return files

    return index(train or root, apart=val), index(val) if val else None


def folder_named(parent: Path, names: Sequence[str]) -> Path | None:
    """The subfolder with the earliest of these names, in any letter case."""
    found = {name.lower(): parent / name for name in subfolders(parent)}
    return next((found[name] for name in names if name in found), None)


def files_under(folder: Path, suffixes: tuple[str, ...], visited: dict[str, int] | None = None) -> Iterator[str]:
    """Relative paths at any depth, in a fixed order. `visited` receives each folder's modification time."""
    pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while pending:
        relative, ancestors = pending.pop()
        status = (folder / relative).stat()
        if (identity := (status.st_dev, status.st_ino)) in ancestors:  # a link back up the tree
            continue
        if visited is not None:
            visited[str(folder / relative)] = status.st_mtime_ns
        with os.scandir(folder / relative) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan if not _is_litter(entry.name))
        yield from (relative + name for name, is_folder in entries if not is_folder and name.lower().endswith(suffixes))
        pending += [(f"{relative}{name}/", (*ancestors, identity)) for name, is_folder in entries[::-1] if is_folder]


def _index(folder: Path, classes: Sequence[str], suffixes: tuple[str, ...]) -> Files:
    key = json.dumps([str(folder.resolve()), classes, suffixes])
    cache = cache_folder() / f"index-1-{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cache) as stored:
        # Adding, removing or renaming a file changes the time of its folder.
        if all(os.stat(path).st_mtime_ns == time for path, time in json.loads(stored["times"].tobytes()).items()):
            return Files(folder, stored["names"].tobytes(), stored["ends"], stored["labels"])

    labels = {name: label for label, name in enumerate(classes)}
    times = {str(folder.resolve()): folder.stat().st_mtime_ns} if folder.is_dir() else {}
    names = sorted(subfolders(folder))
    if strangers := [name for name in names if _tidy(name) not in labels]:
        raise InputError(
            f"{folder} has classes that are not in the class list: {some_of(strangers)}. See data.classes."
        )
    entries = (
        (f"{name}/{path}", label)
        for name, label in ((name, labels[_tidy(name)]) for name in names)
        for path in files_under(folder.resolve() / name, suffixes, times)
    )
    files = Files.of(folder, entries)
    if len(files) >= _WORTH_CACHING:
        with suppress(OSError):  # the cache only saves time
            cache.parent.mkdir(parents=True, exist_ok=True)
            names_array, times_array = (np.frombuffer(b, np.uint8) for b in (files.names, json.dumps(times).encode()))
            with replacing(cache) as partial, partial.open("wb") as file:
                np.savez(file, names=names_array, times=times_array, ends=files.ends, labels=files.labels)
    return files


def subfolders(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"the data folder {folder} does not exist")
    with os.scandir(folder) as scan:
        return [entry.name for entry in scan if entry.is_dir() and not _is_litter(entry.name)]


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents as separate characters
