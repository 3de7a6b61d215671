"""Checks that `--output` may be written. An existing file is replaced only if it is plainly the command's own."""

import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ...models import InputError
from ...models.atomic import is_partial
from ..config import Config
from ..data import SPLIT_NAMES
from ..tasks import task_class

TABLE_FORMATS = {".csv": "csv", ".json": "json", ".jsonl": "jsonl"}  # by suffix

_MAX_LINE_LENGTH = 2**24
_MAX_SCORES_BYTES = 2**26
_CLASSIFIER_HEADER = re.compile(r"path,label,probability(,label_\d+,probability_\d+)*")
_TEXT_LINE = re.compile(r".+\.\w+: (no tags|.+ -?\d[\d.e+-]*%?)")
_RECORD_KEYS = (
    ["path", "label", "probability", "top"],
    ["path", "tags", "probabilities"],
    ["path", "values"],
    ["path", "output"],
)


def check_for_scores(output: Path, config: Config) -> None:
    """Raises unless `vit2d eval` may write `output`."""
    require_replaceable(output, "eval", holds_scores, config)


def check_for_embeddings(output: Path, config: Config) -> None:
    """Raises unless `vit2d embed` may write `output`."""
    require_replaceable(output, "embed", holds_embeddings, config)


def check_for_predictions(output: str | None, config: Config, class_names: Sequence[str]) -> None:
    """Raises unless `output` can take the task's kind of predictions, and `vit2d predict` may write it."""
    task_type = task_class(config.task.name) if config.task.own is None else type(config.task.own)
    if task_type.predicts_images:
        picture_folder(output)
    elif output is None:
        return
    elif task_type.predicts_images is None and not Path(output).is_file():  # it may give images or a table
        if Path(output).is_dir():
            picture_folder(output)
    else:
        require_replaceable(Path(output), "predict", partial(holds_predictions, names=class_names), config)


def require_npz_name(output: Path) -> None:
    if output.suffix.lower() != ".npz" or output.is_dir():
        raise InputError(f"--output should be a file that ends in .npz, not {output}")


def picture_folder(output: str | None) -> Path:
    """Returns `output` as the folder for predicted images. Raises unless it names a new or empty one."""
    if output is None or Path(output).suffix.lower() in (*TABLE_FORMATS, ".png"):
        raise InputError("this model gives a picture for each file: name a folder for them with --output")
    folder = Path(output)
    if folder.exists() and (not folder.is_dir() or _holds_finished_files(folder)):  # a mask has the true one's name
        raise InputError(f"{folder} already exists: predict into a new or empty folder")
    return folder


def _holds_finished_files(folder: Path) -> bool:
    """Returns whether a folder holds more than the unfinished files of a command that was killed."""
    return any(not is_partial(path) for path in folder.iterdir())


def require_replaceable(output: Path, command: str, is_own: Callable[[Path], bool], config: Config) -> None:
    """Raises unless `output` is a new or empty file, a pipe, or a file that `is_own` and that no config reads."""
    if output.is_dir():
        raise InputError(f"--output should be a file, and {output} is a folder")
    if not output.parent.is_dir():
        raise InputError(f"{output} cannot be written: there is no folder {output.parent}")
    if not output.is_file() or not output.stat().st_size:
        return
    if any(path.is_file() and path.samefile(output) for path in _data_files(config)):
        raise InputError(f"{output} is a list of the run's data: name another file with --output")
    with suppress(ValueError, RecursionError, csv.Error, zipfile.BadZipFile):
        if is_own(output):
            return
    raise InputError(
        f"{output} already exists, and is not plainly an earlier output of `vit2d {command}`. "
        "Name another file with --output, or remove it."
    )


def holds_scores(path: Path) -> bool:
    """Returns whether the file looks like an output of `vit2d eval`."""
    if path.stat().st_size > _MAX_SCORES_BYTES:
        return False
    scores = json.loads(path.read_bytes())
    return isinstance(scores, dict) and isinstance(scores.get("samples"), int) and list(scores)[-1] == "classes"


def holds_embeddings(path: Path) -> bool:
    """Returns whether the file looks like an output of `vit2d embed`."""
    with zipfile.ZipFile(path) as archive:
        return archive.namelist() == ["features.npy", "paths.npy"]


def holds_predictions(path: Path, names: Sequence[str]) -> bool:
    """Returns whether the file looks like an output of `vit2d predict`. `names` are the model's tags.

    A regression's CSV never counts, since a list of true numbers looks the same.
    """
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        lines = (line.rstrip("\n") for line in iter(lambda: file.readline(_MAX_LINE_LENGTH), ""))
        first = next(lines)
        if first == "[":
            first = next(lines, "").removesuffix(",")
        if first == "[]":
            return True
        if first.startswith("{"):
            return list(json.loads(first)) in _RECORD_KEYS
        if _TEXT_LINE.fullmatch(first):
            return all(_TEXT_LINE.fullmatch(line) for line in lines)
    if _CLASSIFIER_HEADER.fullmatch(first):
        return True
    return bool(names) and next(csv.reader([first])) == ["path", "tags", *names]


def _data_files(config: Config) -> Iterator[Path]:
    """Yields the paths in the config's data section, and in that of the run whose folder holds the weights."""
    sections: list[dict[str, Any]] = [vars(config.data)]
    weights = Path(config.model.weights or "").expanduser()
    for folder in (weights, *weights.parents[:2]):
        with suppress(OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
            sections.append(dict(yaml.safe_load((folder / "config.yaml").read_bytes())["data"]))
    for section in sections:
        root = Path(str(section.get("root") or "")).expanduser()
        yield root
        for split in ("train", "val", "test"):
            name = section.get(split)
            if isinstance(name, str | Path):
                yield Path(name).expanduser()
                yield root / name
            elif section.get("source") == "list" and section.get("root"):
                yield from (path for path in root.glob("*.?sv") if path.stem.lower() in SPLIT_NAMES)
