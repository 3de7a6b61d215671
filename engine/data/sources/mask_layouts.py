"""Works out from the files which patterns could pair images with masks."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, islice
from pathlib import Path

import numpy as np

from ....models.errors import InputError
from ..decode.extents import slabs
from ..decode.mask_files import MaskReader
from ..unsettled import Choice
from .file_search import MASK_SUFFIXES, MOST_FILES_SEARCHED, files_under, split_suffix
from .mask_patterns import listed_ids
from .split_names import TEST_NAMES, TRAINING_NAMES, with_split_placeholder

_LAST_WORD = re.compile(r"[_.-][A-Za-z]+\d?[A-Za-z]*$")  # such as _mask, .depth, _labelIds or _leftImg8bit
_MOST_NAMESAKES = 40  # an id that more patterns share, such as 0, tells nothing
_MOST_LAYOUTS = 200
_FILES_LOOKED_AT = 3
Key = tuple[str, str]  # a split, or nothing, and an id


def possible_layouts(root: Path, max_pixels: int) -> list[Choice]:
    """Returns values for data.images, data.masks and perhaps data.ids, with those that pair the most files first."""
    files: dict[str, dict[Key, str]] = defaultdict(dict)  # by pattern
    patterns_with: dict[Key, set[str]] = defaultdict(set)
    for name in islice(files_under(root, MASK_SUFFIXES), MOST_FILES_SEARCHED):
        for pattern, key in _readings(name):
            files[pattern][key] = name
            patterns_with[key].add(pattern)
    shared: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for key, patterns in patterns_with.items():
        for pair in combinations(sorted(patterns), 2) if len(patterns) <= _MOST_NAMESAKES else ():
            shared[pair].append(key)

    found: list[tuple[str, str, list[Key]]] = []
    explained: list[set[str]] = []  # the files of each pair of patterns so far
    for pair in sorted(shared, key=lambda pair: (-len(shared[pair]), len("".join(pair)), pair)):
        own = {files[pattern][key] for pattern in pair for key in shared[pair]}
        if any(own <= earlier for earlier in explained):
            continue
        if len(explained) == _MOST_LAYOUTS:
            break
        explained.append(own)
        keys = sorted(shared[pair])[:: max(1, len(shared[pair]) // _FILES_LOOKED_AT)][:_FILES_LOOKED_AT]
        variety = {one: max(_variety(root / files[one][key], max_pixels) for key in keys) for one in pair}
        masks, images = sorted(pair, key=variety.__getitem__)
        if variety[masks] < variety[images]:
            found.append((images, masks, shared[pair]))

    all_masks = {files[masks][key] for _, masks, keys in found for key in keys}
    trainable = [layout for layout in found if any(split in ("", *TRAINING_NAMES) for split, _ in layout[2])]
    layouts = []
    for images, masks, keys in trainable or found:
        if files[images][keys[0]] not in all_masks:  # one kind of mask is no image for another
            lists = [] if keys[0][0] else _id_lists(root, {key[1]: files[images][key] for key in keys})
            layout = {"images": images, "masks": masks}
            layouts += [layout | {"ids": ids} for ids in lists] or [layout]
    return layouts


def _readings(name: str) -> Iterator[tuple[str, Key]]:
    """Yields each pattern that a path could follow, with its split and id under that pattern."""
    path, ending = split_suffix(name)
    *folders, stem = path.split("/")
    marked = [with_split_placeholder(folder) for folder in folders]
    split = next((split for _, split in marked if split), "")
    last_split = max((place + 1 for place, (_, split) in enumerate(marked) if split), default=0)
    start = stem
    while start:
        for depth in range(last_split, len(folders) + 1):
            folder = "".join(f"{pattern}/" for pattern, _ in marked[:depth])
            yield f"{folder}{{id}}{stem[len(start) :]}{ending}", (split, "/".join([*folders[depth:], start]))
        word = _LAST_WORD.search(start)
        start = start[: word.start()] if word else ""


def _variety(path: Path, max_pixels: int) -> tuple[int, int]:
    """Returns what is less for a mask than for its image: whether it is in colour, and how many values it has."""
    try:
        reader = MaskReader(path, max_pixels)
        parts = list(slabs(reader.size))
        file = reader.read(parts[len(parts) // 2])
    except InputError:
        return 2, 0
    is_in_colour = file.numbers is None
    return int(is_in_colour), len(np.unique(np.asarray(file.colours if is_in_colour else file.numbers)))


def _id_lists(root: Path, images: dict[str, str]) -> list[str]:
    """Returns the patterns of lists, one for each of several splits, that name only these images, given by id."""
    known = {*images, *map(os.path.basename, images.values())}
    lists = defaultdict(list)
    for name in islice(files_under(root, (".txt", ".csv")), MOST_FILES_SEARCHED):
        pattern, split = with_split_placeholder(name)
        if split and split not in TEST_NAMES:  # whose masks are often withheld
            lists[pattern].append(name)
    several = {pattern: names for pattern, names in lists.items() if len(names) > 1}
    return [key for key, names in several.items() if all({*listed_ids(root / name)} <= known for name in names)]
