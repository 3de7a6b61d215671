"""Finding the files below a folder, and counting what is passed over."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ....models.errors import InputError, some_of

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".npy")
_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini")


@dataclass
class Walk:
    """What a search notices on its way."""

    classes_in: Path | None = None  # a link from one of its class folders into another is not followed
    times: dict[str, int] = field(default_factory=dict)  # when each folder was last changed
    passed_over: Counter[str] = field(default_factory=Counter)  # by kind

    def listing(self) -> str:
        return some_of([f"{count:,} {kind}" for kind, count in self.passed_over.most_common()], 8)

    def notes(self, folder: Path) -> list[str]:
        return [f"passed over in {folder}: {self.listing()}"] if self.passed_over else []


def files_under(folder: Path, suffixes: tuple[str, ...], walk: Walk | None = None) -> Iterator[str]:
    """Relative paths at any depth, in a fixed order."""
    walk, start = walk or Walk(), folder.resolve()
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
                else:
                    walk.passed_over[os.path.splitext(entry.name)[1].lower() or "without an ending"] += 1
            elif not entry.is_symlink():
                below.append((f"{relative}{entry.name}/", (*ancestors, ancestors[-1] / entry.name)))
            elif _leads_astray(target := Path(entry).resolve(), ancestors, walk.classes_in):
                walk.passed_over["links that lead back or to another class"] += 1
            else:
                below.append((f"{relative}{entry.name}/", (*ancestors, target)))
        pending += reversed(below)


def suffixes_for(folder: Path, suffixes: tuple[str, ...]) -> tuple[str, ...]:
    """Arrays count as images only where there are no others. Beside those they tend to be masks or features."""
    if ".npy" in suffixes or any(files_under(folder, suffixes)) or not any(files_under(folder, (".npy",))):
        return suffixes
    return (".npy",)


def subfolders(folder: Path) -> list[str]:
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
    return name.startswith(".") or name.lower() in _LITTER


def _leads_astray(target: Path, ancestors: tuple[Path, ...], classes_in: Path | None) -> bool:
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        return True
    if classes_in is None or target.is_relative_to(ancestors[0]):
        return False
    if not target.is_relative_to(classes_in):
        return classes_in.is_relative_to(target)
    return not is_litter(target.relative_to(classes_in).parts[0]) if target != classes_in else True


def _holds_runs(folder: Path) -> bool:
    """vit2d's own output, when it was started within the data."""
    return os.path.exists(folder / ".lock") or (folder.name == "runs" and any(folder.glob("*/.lock")))
