"""Recognises the usual names of splits: of folders, of shards and in a list's column."""

import re
from collections.abc import Sequence
from pathlib import Path

from ....models.errors import some_of
from .file_search import subfolders

TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "dev")  # the earliest that is there validates
TEST_NAMES = ("test", "testing")
SCORED_NAMES = VALIDATION_NAMES + TEST_NAMES
SPLIT_NAMES = TRAINING_NAMES + SCORED_NAMES
_IN_A_NAME = re.compile(f"(?<![a-z])({'|'.join(SPLIT_NAMES)})(?![a-z])")
_LEADING = re.compile("(train|val|test)_?(annot|mask|label|gt|im|seg)")


def split_in(name: str) -> str | None:
    """Returns the split that is a word of this name, such as train for seg_train."""
    found = _IN_A_NAME.search(name.lower())
    return found[1] if found else None


def splits_among(names: Sequence[str]) -> dict[str, str]:
    """Returns the names that are splits, keyed by split. Longer names count as a pair, like seg_train and seg_test."""
    by_pattern: dict[str, dict[str, str]] = {}
    for name in sorted(names):
        split = split_in(name)
        if split:
            by_pattern.setdefault(_IN_A_NAME.sub("*", name.lower(), count=1), {})[split] = name
    if "*" in by_pattern:
        return by_pattern["*"]
    pairs = [
        splits for splits in by_pattern.values() if splits.keys() & TRAINING_NAMES and splits.keys() & SCORED_NAMES
    ]
    return pairs[0] if len(pairs) == 1 else {}


def folder_named(parent: Path, names: Sequence[str]) -> Path | None:
    """Returns the subfolder with the earliest of these names, in any letter case."""
    below = subfolders(parent)
    found = {name.lower(): name for name in below} | splits_among(below)
    return next((parent / found[name] for name in names if name in found), None)


def with_split_placeholder(name: str) -> tuple[str, str]:
    """Returns a name with {split} for the split in it, and that split, if any. It may lead a word, as in trainannot."""
    found = _IN_A_NAME.search(name.lower()) or _LEADING.match(name.lower())
    if found is None:
        return name, ""
    return f"{name[: found.start(1)]}{{split}}{name[found.end(1) :]}", found[1]


def unused_note(names: Sequence[str], parent: Path) -> str:
    """Returns a line on the folders or splits that are not read."""
    has_test = any(split_in(name) in TEST_NAMES for name in names)
    return f"not used: {some_of(names)} in {parent}" + (". eval --split test scores the test split" if has_test else "")
