"""Finds the tar files of each split, from patterns or from their names."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from ....models.errors import InputError, some_of
from ..unsettled import Unsettled
from .file_search import subfolders
from .source import Request
from .split_names import SCORED_NAMES, TEST_NAMES, TRAINING_NAMES, VALIDATION_NAMES, split_in, splits_among

TAR_SUFFIXES = {".tar", ".tgz"}  # a compressed shard is found too, so that it gets a message
_MOST_SHARDS = 1_000_000
_BRACE_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")

ShardsBySplit = dict[str | None, list[Path]]  # None for those that are named after no split


def find_shards(request: Request) -> tuple[list[list[Path]], list[str]]:
    """Returns the training shards and any validation shards, and notes for the user."""
    data = request.data
    val = [] if data.val is None else _named_shards(data.val, request.root)
    notes = []
    if data.train:
        train = _named_shards(data.train, request.root)
    else:
        by_split = _shards_by_split(request.root)
        # A run goes on with the shards that it began with.
        if request.settled is None:
            _refuse_unclear_splits(by_split, request.root, has_val=bool(val))
        found = sorted(path for paths in by_split.values() for path in paths)
        train = sorted(path for name in TRAINING_NAMES for path in by_split.get(name, []))
        if val or not train:
            train = found
        else:
            val = next((by_split[name] for name in request.val_names if name in by_split), [])
        unused = sorted({*found} - {*train, *val})
        if unused:
            notes.append(f"not used: {some_of([str(path) for path in unused], 3)}")
    counts = Counter(path.resolve() for path in train + val)
    repeated = [str(path) for path, count in counts.items() if count > 1]
    if repeated:
        raise InputError(f"data.train and data.val name {some_of(repeated, 3)} more than once")
    return [train, val] if val else [train], notes


def _shards_by_split(root: Path) -> ShardsBySplit:
    """Returns the root's shards by the split in their names. If it has none, its folders may be the splits."""
    if root.is_dir() and not _shards_in(root):
        folders = splits_among(subfolders(root))
        if folders:
            return {split: list(_expand(name, root)) for split, name in folders.items()}
    by_split: ShardsBySplit = {}
    for path in _expand(".", root):
        by_split.setdefault(split_in(path.name), []).append(path)
    return by_split


def _refuse_unclear_splits(by_split: ShardsBySplit, root: Path, has_val: bool) -> None:
    """Raises InputError unless the names leave one choice of training shards."""
    all_have_splits = None not in by_split and by_split.keys() & TRAINING_NAMES
    if len(by_split) == 1 or (all_have_splits and not has_val):
        return
    patterns = {split: _patterns_for(paths, root) for split, paths in by_split.items()}
    train = [pattern for split in patterns if split not in SCORED_NAMES for pattern in patterns[split]]
    validation_splits = [split for split in VALIDATION_NAMES if split in patterns]
    choice = {"train": train}
    if validation_splits and not has_val:
        choice["val"] = patterns[validation_splits[0]]
    test_splits = [split for split in TEST_NAMES if split in patterns]
    if test_splits:
        choice["test"] = patterns[test_splits[0]]
    examples = some_of([str(paths[0].relative_to(root)) for paths in by_split.values()])
    problem = f"the shards in {root} have names such as {examples}, so it is unclear which to read."
    if not train:
        raise InputError(f"{problem} Name them in data.train, or with --data.")
    raise Unsettled(f"{problem} All may be trained on that are not named for validation or testing.", [choice])


def _patterns_for(paths: list[Path], root: Path) -> list[str]:
    """Returns wildcards for these shards. Only digits vary, so that none matches a shard of another split."""
    return sorted({re.sub(r"[0-9]", "[0-9]", glob.escape(str(path.relative_to(root)))) for path in paths})


def _named_shards(given: Any, root: Path) -> list[Path]:
    """Returns the shards that the value of data.train or data.val stands for."""
    patterns = given if isinstance(given, list | tuple) else [given]
    if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        raise InputError("data.train and data.val should name shards here, such as 'train-{000..127}.tar'")
    return [path for pattern in patterns for path in _expand(os.fspath(pattern), root)]


def _expand(pattern: str, root: Path) -> Iterator[Path]:
    """Yields the shards that a brace pattern, a wildcard or a folder stands for."""
    if "://" in pattern or pattern.startswith("pipe:"):
        raise InputError(f"{pattern} is no file. Shards are read in place, so copy them to a disk first.")
    for name in _expand_braces(pattern):
        path = root / Path(name).expanduser()
        if path.is_dir():
            found = _shards_in(path)
        elif path.exists():
            found = [path]
        else:
            found = sorted(root / match for match in glob.glob(name, root_dir=root))
        if not found:
            raise InputError(f"{path} {'holds no .tar files' if path.is_dir() else 'does not exist'}")
        yield from found


def _expand_braces(pattern: str) -> list[str]:
    too_many = InputError(f"{pattern} is past the limit of {_MOST_SHARDS:,} shards")
    # braceexpand builds each range whole before it yields a name.
    for first, last, step in _BRACE_RANGE.findall(pattern):
        if abs(int(last) - int(first)) >= _MOST_SHARDS * max(1, int(step or 1)):
            raise too_many
    try:
        names = list(islice(braceexpand(pattern, escape=False), _MOST_SHARDS + 1))
    except ValueError:
        raise InputError(f"the braces in {pattern} do not match") from None
    if len(names) > _MOST_SHARDS:
        raise too_many
    return names


def _shards_in(folder: Path) -> list[Path]:
    visible = (file for file in folder.iterdir() if not file.name.startswith("."))
    return sorted(file for file in visible if TAR_SUFFIXES & set(file.suffixes))
