"""CSV and TSV lists of path and label."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ...models.errors import InputError
from ..config.schema import DataConfig
from ..text_files import read_text
from .folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from .splits import Files, class_list

_SEPARATORS = ",\t;| "
_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "y")
_MOST_TITLE_LINES = 20


def index_lists(data: DataConfig) -> tuple[Files, Files | None, list[str]]:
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
    tables = [list(read_list(path)) for path in paths]
    classes = class_list((label for _, _, label in tables[0]), data.classes)
    if not data.classes:
        _refuse_near_twins(classes, paths[0])
    labels = {name: label for label, name in enumerate(classes)}
    if data.classes and not any(name.isdigit() for name in classes):
        labels |= {str(label): label for label in range(len(classes))}
    files = [
        Files.of(root or path.parent, _checked(table, path, root or path.parent, labels, data.skip_damaged))
        for path, table in zip(paths, tables, strict=True)
    ]
    return files[0], files[1] if val is not None else None, classes


def read_list(path: Path) -> Iterator[tuple[int, str, str]]:
    """Line number, file and label of each row. Titles, a header, comments and empty rows are passed over."""
    text = read_text(path, limit_mb=2048)
    separator, path_column, label_column, first_line = _find_table(text, path)
    for line, cells in _rows(text, separator, path):
        if line < first_line:
            continue
        name, label = ([*cells, ""][min(column, len(cells))] for column in (path_column, label_column))
        if not name or not label:
            raise InputError(f"{path}:{line}: this row has no {'label' if name else 'path'}")
        label = unicodedata.normalize("NFC", label)
        yield line, name.replace("\\", "/"), re.sub(r"^(\d+)\.0+$", r"\1", label)  # pandas writes 3 as 3.0


def _rows(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip().strip("\u200b\ufeff") for cell in row]
            if any(cells) and (_is_file(cells[0]) or not cells[0].startswith("#")):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}") from None


def _find_table(text: str, path: Path) -> tuple[str, int, int, int]:
    """The separator, the two columns and the first line of data. The first cell that names a file shows them."""
    start = "\n".join(text[: 2**16].split("\n")[: _MOST_TITLE_LINES + 2])
    found = []
    for separator in _SEPARATORS:
        above: list[str] = []
        for line, cells in _rows(start, separator, path):
            columns = [column for column, cell in enumerate(cells) if _is_file(cell)]
            if columns and sum(map(bool, cells)) > 1:
                found.append((line, separator, columns[0], cells, above))
                break
            above = cells
    if not found:
        raise InputError(f"{path} does not start with rows of an image's path and its label, such as cats/1.jpg,cat")
    line, separator, path_column, cells, header = min(found, key=lambda table: table[0])
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    candidates = [names.index(name) for name in _LABEL_HEADERS if name in names][:1]
    if not candidates and any(_is_file(cell) for cell in header):
        raise InputError(f"{path}:{line - 1}: this row has no label")
    candidates = candidates or [column for column, cell in enumerate(cells) if cell and column != path_column]
    if len(candidates) != 1:
        raise InputError(f"{path}:{line}: several columns could hold the label. Add a header that calls one 'label'.")
    return separator, path_column, candidates[0], line


def _checked(
    table: list[tuple[int, str, str]], path: Path, root: Path, labels: dict[str, int], allow_missing: bool
) -> Iterator[tuple[str, int]]:
    for line, name, label in table:
        if label not in labels:
            raise InputError(f"{path}:{line}: the label '{label}' is not in the class list. See data.classes.")
        if not os.path.isfile(os.path.join(root, name)):
            spellings = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
            present = [spelling for spelling in spellings if (root / spelling).is_file()]
            if not present and not allow_missing:
                raise InputError(f"{path}:{line}: {root / name} does not exist")
            name = present[0] if present else name
        yield name, labels[label]


def _refuse_near_twins(classes: list[str], path: Path) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            raise InputError(
                f"{path} has the labels '{twin}' and '{name}'. Make them alike, or list both in data.classes."
            )


def _locate(path: Path, root: Path | None) -> Path:
    return root / path if root is not None and ((root / path).exists() or not path.exists()) else path


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
