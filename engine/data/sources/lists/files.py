"""Finds the file that a list's cell names."""

import os
import unicodedata
from pathlib import Path

from .....models.errors import InputError, some_of
from ..file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_READABLE = IMAGE_SUFFIXES + VIDEO_SUFFIXES
# Formats that vit2d does not read. A line that names such a file is still a row, and no title.
_OTHERS = (".heic", ".heif", ".dcm", ".jp2", ".jxl", ".nii", ".nii.gz", ".svs", ".exr", ".dng", ".cr2", ".nef", ".npz")


def has_ending(cell: str) -> bool:
    """Returns whether a cell ends like the name of an image or a video."""
    return cell.lower().endswith(_READABLE + _OTHERS)


class ListedFiles:
    """Looks up a list's paths below a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._stems: dict[str, dict[str, list[str]]] = {}  # by folder

    def exists(self, cell: str) -> bool:
        return bool(cell) and bool(self._candidates(cell.replace("\\", "/")))

    def find(self, name: str) -> str | None:
        """Returns a path as the disk spells it, or None if there is no such file. `name` may lack its ending."""
        found = self._candidates(name)
        if len(found) > 1:
            raise InputError(f"'{name}' could be {some_of(found)} in {self.root}. Give the ending in the list.")
        return found[0] if found else None

    def _candidates(self, name: str) -> list[str]:
        if os.path.isfile(os.path.join(self.root, name)):
            return [name]
        for spelling in (unicodedata.normalize(form, name) for form in ("NFC", "NFD")):
            if spelling != name and os.path.isfile(os.path.join(self.root, spelling)):
                return [spelling]
        if has_ending(name):
            return []
        folder, stem = os.path.split(name)
        files = self._by_stem(folder).get(unicodedata.normalize("NFC", stem), [])
        return [os.path.join(folder, file) for file in files]

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            place = os.path.join(self.root, folder)
            for file in sorted(os.listdir(place)) if os.path.isdir(place) else []:
                if file.lower().endswith(_READABLE):
                    stems.setdefault(unicodedata.normalize("NFC", os.path.splitext(file)[0]), []).append(file)
        return self._stems[folder]
