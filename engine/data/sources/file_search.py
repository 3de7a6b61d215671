"""Finds the files below a folder, and counts those that are passed over."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ....models.errors import InputError, some_of
from ..decode.geotiff import SIDECAR_SUFFIXES
from ..decode.volumes import VOLUME_SUFFIXES

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".npy")
MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".npy", *VOLUME_SUFFIXES)
MOST_FILES_SEARCHED = 300_000  # for the settings that a refusal proposes
_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini")


@dataclass
class Walk:
    """Collects what a search passes over, and the times by which a cached index is known to be current."""

    classes_in: Path | None = None  # a link from one of its class folders into another is not followed
    times: dict[str, int] = field(default_factory=dict)  # when each folder was last changed
    passed_over: Counter[str] = field(default_factory=Counter)  # by kind

    def listing(self) -> str:
        return some_of([f"{count:,} {kind}" for kind, count in self.passed_over.most_common()], 8)

    def notes(self, folder: Path) -> list[str]:
        return [f"passed over in {folder}: {self.listing()}"] if self.passed_over else []


def files_under(folder: Path, suffixes: tuple[str, ...], walk: Walk | None = None) -> Iterator[str]:
    """Yields the relative paths of the files with these suffixes, at any depth and in a fixed order."""
    walk = walk or Walk()
    start = folder.resolve()
    # Each folder's relative path, and the real paths of the folders that lead to it, its own last.
    pending: list[tuple[str, tuple[Path, ...]]] = [("", (start,))]
    while pending:
        relative, ancestors = pending.pop()
        walk.times[str(start / relative)] = (start / relative).stat().st_mtime_ns
        with os.scandir(start / relative) as scan:
            entries = sorted((entry for entry in scan if not is_litter(entry.name)), key=lambda entry: entry.name)
        below = []
        for entry in entries:
            if entry.is_symlink() and not os.path.exists(entry):
                walk.passed_over["broken links"] += 1
            elif not entry.is_dir():
                if entry.name.lower().endswith(suffixes):
                    yield relative + entry.name
                elif not entry.name.lower().endswith(SIDECAR_SUFFIXES):
                    walk.passed_over[os.path.splitext(entry.name)[1].lower() or "without an ending"] += 1
            elif not entry.is_symlink():
                below.append((f"{relative}{entry.name}/", (*ancestors, ancestors[-1] / entry.name)))
            elif _is_loop_or_other_class(Path(entry).resolve(), ancestors, walk.classes_in):
                walk.passed_over["links that lead back or to another class"] += 1
            else:
                below.append((f"{relative}{entry.name}/", (*ancestors, Path(entry).resolve())))
        pending += reversed(below)


def suffixes_for(folder: Path, suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Returns `suffixes`, or .npy if the folder has only such files. Beside images, they tend to be masks."""
    if ".npy" in suffixes or any(files_under(folder, suffixes)) or not any(files_under(folder, (".npy",))):
        return suffixes
    return (".npy",)


def split_suffix(name: str) -> tuple[str, str]:
    """Returns a path without its ending, and the ending. That of a compressed volume is .nii.gz."""
    stem, suffix = os.path.splitext(name)
    return (name[:-7], name[-7:]) if name.lower().endswith(".nii.gz") else (stem, suffix)


def subfolders(folder: Path) -> list[str]:
    """Returns the names of the subfolders, without litter, links that lead back up, and vit2d's own runs."""
    if folder.is_file():
        raise InputError(f"{folder} is a file, and data.source needs a folder here. For a list of files, use `list`.")
    if not folder.is_dir():
        raise InputError(f"the data folder {folder} does not exist")
    own = folder.resolve()
    with os.scandir(folder) as scan:
        return [
            entry.name
            for entry in scan
            if entry.is_dir()
            and not is_litter(entry.name)
            and not (entry.is_symlink() and own.is_relative_to(Path(entry).resolve()))
            and not _holds_runs(Path(entry))
        ]


def is_litter(name: str) -> bool:
    """Returns whether a name is hidden, or one that operating systems and archivers leave behind."""
    return name.startswith(".") or name.lower() in _LITTER


def _is_loop_or_other_class(target: Path, ancestors: tuple[Path, ...], classes_in: Path | None) -> bool:
    """Returns whether a link to `target` leads into a loop, or into another class."""
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        return True
    if classes_in is None or target.is_relative_to(ancestors[0]):
        return False
    if not target.is_relative_to(classes_in):
        return classes_in.is_relative_to(target)
    return target == classes_in or not is_litter(target.relative_to(classes_in).parts[0])


def _holds_runs(folder: Path) -> bool:
    """Returns whether a folder is vit2d's own output, as when a run was started within the data."""
    return os.path.exists(folder / ".lock") or (folder.name == "runs" and any(folder.glob("*/.lock")))
