"""Pairs images with masks by the patterns data.images, data.masks and data.ids."""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from ....models.errors import InputError, some_of
from ...text_files import read_text
from ..patterns import compile_pattern, fixed_folder
from .file_search import MASK_SUFFIXES, files_under
from .indexing_progress import counted
from .source import Request
from .split_names import TRAINING_NAMES, unused_note

ByKey = dict[tuple[str, str], str]  # paths below the root, by their split in lower case, or nothing, and their id


class Pairs(NamedTuple):
    """One split's images and masks, as paths below their folders. An image without a mask has None."""

    image_folder: Path
    mask_folder: Path
    names: list[tuple[str, str | None]]
    origin: str


def pairs_by_patterns(request: Request, images_pattern: str, masks_pattern: str, notes: list[str]) -> list[Pairs]:
    """Returns the pairs to train on, and any to score."""
    root = request.root
    ids = request.data.ids
    if ("{split}" in images_pattern) != ("{split}" in masks_pattern) or (ids and "{split}" in images_pattern):
        raise InputError("{split} should be in both data.images and data.masks, or else in data.ids alone")
    # A file that matches both belongs to the longer pattern: {id}_mask.png, and not {id}.png.
    if len(masks_pattern) >= len(images_pattern):
        masks = _matching(root, "data.masks", masks_pattern, set())
        images = _matching(root, "data.images", images_pattern, {*masks.values()})
    else:
        images = _matching(root, "data.images", images_pattern, set())
        masks = _matching(root, "data.masks", masks_pattern, {*images.values()})
    folder = fixed_folder(images_pattern)
    found = sorted({split for split, _ in images})
    if ids:
        found = sorted(match["split"] for match in _matches(root, "data.ids", ids, required="split"))

    def chosen(given: str | None, names: tuple[str, ...]) -> str | None:
        if given and given.lower() not in map(str.lower, found):
            raise InputError(f"no file has '{given}' as its {{split}}. There are: {some_of(found, 8) or 'none'}.")
        wanted = (given.lower(),) if given else names
        return next((split for name in wanted for split in found if split.lower() == name), None)

    train = "" if found == [""] else chosen(request.data.train, TRAINING_NAMES)
    splits = [split for split in (train, chosen(request.data.val, request.val_names)) if split is not None]
    if not splits or (train is None and request.names == []):
        raise InputError(f"the splits in {root} are {some_of(found, 8)}. Name the one to train on in data.train.")
    if len(splits) < len(found):
        notes.append(unused_note([split for split in found if split not in splits], root))

    pairs = []
    for split in splits:
        origin = root / (ids or images_pattern).replace("{split}", split)
        keys = _listed_keys(origin, images) if ids else [key for key in images if key[0] == split]
        names = [(images[key].removeprefix(folder), masks.get(key)) for key in keys]
        pairs.append(Pairs(root / folder, root, names, str(origin)))
    unmatched = [name for key, name in masks.items() if key not in images]
    if unmatched:
        notes.append(f"masks without an image in {root}: {some_of(unmatched, 3)}")
    notes.append(f"images from {images_pattern}; masks from {masks_pattern}")
    return pairs


def listed_ids(path: Path) -> list[str]:
    """Returns the first cell of each line."""
    lines = read_text(path, limit_mb=2048).split("\n")
    return [unicodedata.normalize("NFC", re.split("[,\t]", line)[0].strip()) for line in lines if line.strip()]


def _listed_keys(path: Path, images: ByKey) -> list[tuple[str, str]]:
    """Returns the keys of the images that a file lists, each by its id or its name."""
    keys = {os.path.basename(name): key for key, name in images.items()} | {key[1]: key for key in images}
    listed = listed_ids(path)
    unknown = [name for name in listed if name not in keys]
    if unknown:
        raise InputError(f"{path} lists {some_of(unknown, 3)}, for which data.images has no file")
    return list(dict.fromkeys(keys[name] for name in listed))


def _matching(root: Path, key: str, pattern: str, excluded: set[str]) -> ByKey:
    files: ByKey = {}
    for match in _matches(root, key, pattern, required="id"):
        if match[0] in excluded:
            continue
        own_key = (match.groupdict().get("split", "").lower(), unicodedata.normalize("NFC", match["id"]))
        if own_key in files:
            raise InputError(f"{key} gives {files[own_key]} and {match[0]} the same id, so neither can be matched")
        files[own_key] = match[0]
    if not files:
        raise InputError(f"{key} matches only files in {root} that the other pattern takes")
    return files


def _matches(root: Path, key: str, pattern: str, required: str) -> list[re.Match[str]]:
    expression = compile_pattern(key, pattern, required, optional=["split"])
    folder = fixed_folder(pattern)
    suffixes = MASK_SUFFIXES if required == "id" else ("",)
    below = files_under(root / folder, suffixes) if (root / folder).is_dir() else []
    matches = [match for name in counted(below, f"indexing {key}") if (match := expression.fullmatch(folder + name))]
    if not matches:
        raise InputError(f"{key} is '{pattern}', which matches no file in {root}")
    return matches
