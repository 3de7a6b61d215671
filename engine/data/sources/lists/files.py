"""Finds the file that a list's cell names."""

import os
import re
import stat
import unicodedata
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .....models.errors import InputError, some_of
from ...patterns import compile_pattern, fixed_folder
from ...splits import Files
from ...unsettled import Unsettled
from ..file_search import IMAGE_SUFFIXES, MOST_FILES_SEARCHED, VIDEO_SUFFIXES, files_under
from ..indexing_progress import counted
from .table import Table, row_with

_READABLE = IMAGE_SUFFIXES + VIDEO_SUFFIXES
# Formats that vit2d does not read. A line that names such a file is still a row, and no title.
_OTHERS = (".heic", ".heif", ".dcm", ".jp2", ".jxl", ".nii", ".nii.gz", ".svs", ".exr", ".dng", ".cr2", ".nef", ".npz")


def has_ending(cell: str) -> bool:
    """Returns whether a cell ends like the name of an image or a video."""
    return cell.lower().endswith(_READABLE + _OTHERS)


class ListedFiles:
    """Looks up a list's paths below a folder, or as the {id} of a pattern."""

    def __init__(self, root: Path, pattern: str | None) -> None:
        self.root = root
        self._pattern = pattern
        self._stems: dict[str, dict[str, list[str]]] = {}  # by folder

    def exists(self, cell: str) -> bool:
        return bool(cell) and bool(self._candidates(cell.replace("\\", "/")))

    def place_of(self, name: str) -> Path:
        """Returns where a name is looked for."""
        return self.root / (self._pattern or "{id}").replace("{id}", name)

    def files_of(self, table: Table, allow_missing: bool) -> Files:
        """Returns the file of each row, as the disk spells it. Each distinct name costs one `stat`."""
        encoded = pc.replace_substring(table.columns[table.path_column], "\\", "/").dictionary_encode()
        codes = encoded.indices.to_numpy()
        names = encoded.dictionary.cast(pa.large_binary()).to_pylist()
        sizes = [-1] * len(names)
        if self._pattern is None:
            self._move_up_for(names[0].decode())
            prefix = os.fsencode(os.path.join(self.root, ""))
            shown = counted(names, f"finding the files of {table.path.name}", total=len(names))
            sizes = [_size(name if name[:1] == b"/" else prefix + name) for name in shown]
        for code in np.flatnonzero(np.array(sizes) < 0).tolist():
            name = names[code].decode()
            found = self._candidates(name) if name else []
            if len(found) > 1:
                raise InputError(f"'{name}' could be {some_of(found)} in {self.root}. Say which in the list.")
            if not found and not (name and allow_missing):
                if not code and name:
                    self.propose_place([name], table.path)
                problem = f"{self.place_of(name)} does not exist"
                raise table.error(row_with(codes, code), problem if name else "this row has no path")
            names[code] = os.fsencode(found[0] if found else name)
            sizes[code] = max(0, _size(os.path.join(os.fsencode(self.root), names[code])))

        distinct = pa.array(names, pa.large_binary())
        same_file = distinct
        if pc.any(pc.match_substring_regex(distinct, r"^/|//|(^|/)\.")).as_py():
            root = os.fsencode(os.path.realpath(self.root))
            same_file = pa.array([os.path.normpath(os.path.join(root, name)) for name in names], pa.large_binary())
        file_of = same_file.dictionary_encode().indices.to_numpy()[codes]
        firsts = np.unique(file_of, return_index=True)[1][file_of]
        in_rows = distinct.take(codes)
        ends = np.cumsum(pc.binary_length(in_rows).to_numpy())
        content = in_rows.buffers()[2][: ends[-1]].to_pybytes()
        return Files(
            self.root, content, ends, np.zeros(len(ends), np.int32), firsts=firsts, sizes=np.array(sizes)[codes]
        )

    def propose_place(self, cells: list[str], listed_in: Path) -> None:
        """Raises Unsettled if a file that one of these cells names lies elsewhere, with the keys that would find it."""
        names = {cell.strip(' "').replace("\\", "/").removeprefix("./") for cell in cells} - {""}
        if self._pattern is not None or not self.root.is_dir():
            return
        places: dict[str, str] = {}
        for path in islice(files_under(self.root, _READABLE), MOST_FILES_SEARCHED):
            for spelling in (path, os.path.splitext(path)[0]):
                starts = (slash.end() for slash in re.finditer("/", spelling))
                places |= {spelling[:start]: path for start in starts if spelling[start:] in names}
        # Large sets come in numbered folders, as images_001 to images_012.
        patterns = sorted({re.sub(r"\d+", "*", folder) + "{id}" for folder in places})
        if patterns:
            problem = f"the files of {listed_in} are not in {self.root} itself, but one is {min(places.values())}."
            raise Unsettled(problem, [{"images": pattern} for pattern in patterns])

    def _move_up_for(self, name: str) -> None:
        """Starts the paths at the root's parent if they begin with the root's own name, as CheXpert's do."""
        root = Path(os.path.abspath(self.root))
        if name.startswith(f"{root.name}/") and not self._candidates(name) and (root.parent / name).is_file():
            self.root = root.parent

    def _candidates(self, name: str) -> list[str]:
        if self._pattern is not None:
            return self._by_id.get(unicodedata.normalize("NFC", name.removeprefix("./")), [])
        for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
            if os.path.isfile(os.path.join(self.root, spelling)):
                return [spelling]
        if has_ending(name):
            return []
        folder, stem = os.path.split(name)
        files = self._by_stem(folder).get(unicodedata.normalize("NFC", stem), [])
        return [os.path.join(folder, file) for file in files]

    @cached_property
    def _by_id(self) -> dict[str, list[str]]:
        """The files that match the pattern, by their {id} with and without an ending."""
        assert self._pattern is not None
        expression = compile_pattern("data.images", self._pattern, required="id")
        folder = fixed_folder(self._pattern)
        found: dict[str, list[str]] = {}
        below = files_under(self.root / folder, _READABLE) if (self.root / folder).is_dir() else []
        for name in counted(below, "indexing data.images"):
            match = expression.fullmatch(folder + name)
            if match:
                key = unicodedata.normalize("NFC", match["id"])
                for spelling in {key, os.path.splitext(key)[0] if has_ending(key) else key}:
                    found.setdefault(spelling, []).append(folder + name)
        return found

    def _by_stem(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            place = os.path.join(self.root, folder)
            for file in sorted(os.listdir(place)) if os.path.isdir(place) else []:
                if file.lower().endswith(_READABLE):
                    stems.setdefault(unicodedata.normalize("NFC", os.path.splitext(file)[0]), []).append(file)
        return self._stems[folder]


def _size(path: bytes) -> int:
    """Returns the size of a file, or -1 if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1
    return status.st_size if stat.S_ISREG(status.st_mode) else -1
