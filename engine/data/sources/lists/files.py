"""The file that a list's cell names."""

import os
import unicodedata
from pathlib import Path

from .....models.errors import InputError, some_of
from ..file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_READABLE = IMAGE_SUFFIXES + VIDEO_SUFFIXES
# A row with one of these is a row all the same, and no title.
_OTHERS = (".heic", ".heif", ".dcm", ".jp2", ".jxl", ".nii", ".nii.gz", ".svs", ".exr", ".dng", ".cr2", ".nef", ".npz")


def has_ending(cell: str) -> bool:
    return cell.lower().endswith(_READABLE + _OTHERS)


class ListedFiles:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._stems: dict[str, dict[str, list[str]]] = {}  # by folder

    def exists(self, cell: str) -> bool:
        return bool(cell) and bool(self._candidates(cell.replace("\\", "/")))

    def find(self, name: str) -> str | None:
        """As the disk spells it. A name may leave out its ending."""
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
        return [
            os.path.join(folder, file) for file in self._by_stem(folder).get(unicodedata.normalize("NFC", stem), [])
        ]

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            place = os.path.join(self.root, folder)
            for file in sorted(os.listdir(place)) if os.path.isdir(place) else []:
                if file.lower().endswith(_READABLE):
                    stems.setdefault(unicodedata.normalize("NFC", os.path.splitext(file)[0]), []).append(file)
        return self._stems[folder]
