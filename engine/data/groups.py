"""Groups of related images, such as those of one patient, video or scene. A group stays in one split."""

import os
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...models.errors import InputError, some_of
from .contents import hash_of
from .patterns import compile_pattern
from .splits import Files, Named, Samples, Splits, known_labels, unwrapped
from .unsettled import Unsettled

_FEWEST_GROUPS = 3  # two values are an attribute, such as a side or a sex, and leave nothing to choose a hold-out from


def group_hashes(samples: Samples, group: str | None) -> np.ndarray | None:
    """Returns a hash of each sample's group by data.group, or None if that sets no groups."""
    named, indices = unwrapped(samples)
    if group in (None, "none") or not isinstance(named, Named) or not len(indices):
        return None
    assert group is not None
    column = named.known_groups()
    if column is not None:
        codes, values = column
        return np.array([hash_of(value.encode()) for value in values], np.uint64)[codes[indices]]
    start = compile_pattern("data.group", group, required="group")
    pattern = re.compile(f"{start.pattern}(/.*)?", start.flags)
    hashes = np.empty(len(indices), np.uint64)
    matched = 0
    for place, index in enumerate(indices.tolist()):
        name = named.name(index)
        match = pattern.fullmatch(name)
        matched += match is not None
        hashes[place] = hash_of(os.fsencode(match["group"] if match else name))
    if not matched:
        raise InputError(f"data.group is '{group}', which matches no path. One of them is '{named.name(0)}'.")
    return hashes


def refuse_possible_groups(splits: Splits) -> None:
    """Raises Unsettled if a column or a level of folders repeats its values, so that a hold-out could part groups."""
    named, indices = unwrapped(splits.train)
    if not isinstance(named, Named):
        return
    files = len(np.unique(named.first_rows()[indices]))
    labels = known_labels(splits.train)
    classes = labels if labels is not None and labels.ndim == 1 else np.zeros(len(indices), np.int64)
    candidates = splits.group_columns | _folder_levels(named)
    found = [key for key, codes in candidates.items() if _could_be_groups(codes[indices], classes, files)]
    if found:
        places = [f"the folders {key}" if "{group}" in key else f"the column {key}" for key in found]
        lower = " If those folders are the classes, point data.root lower." if "*/{group}/*" in found else ""
        raise Unsettled(
            f"in {splits.origins[0]}, images share values of {some_of(places)}. If that marks a patient, a video or "
            "a scene, its images must be held out together." + lower,
            [{"group": key} for key in [*found[:15], "none"]],
        )


def _could_be_groups(codes: np.ndarray, classes: np.ndarray, files: int) -> bool:
    """Returns whether these values join some files, and say more than the class does."""
    count = np.count_nonzero(np.bincount(codes))
    some_code_of_class = np.zeros(classes.max(initial=0) + 1, codes.dtype)
    some_code_of_class[classes] = codes
    return bool(_FEWEST_GROUPS <= count < files and (some_code_of_class[classes] != codes).any())


def _folder_levels(named: Named) -> dict[str, np.ndarray]:
    """Returns, by the pattern for each level of folders, a number for each sample's folder on that level."""
    if isinstance(named, Files):
        names = named.name_array()
    else:
        names = pa.array([os.fsencode(named.name(index)) for index in range(len(named))], pa.large_binary())
    folders = pc.replace_substring_regex(names, "(?s)^(.*/)?[^/]*$", r"\1").dictionary_encode()
    paths = [folder.split(b"/")[:-1] for folder in folders.dictionary.to_pylist()]
    folder_of = folders.indices.to_numpy()
    levels = {}
    for level in range(max(map(len, paths), default=0)):
        on_level = pa.array([path[level] if level < len(path) else b"" for path in paths]).dictionary_encode()
        levels["*/" * level + "{group}/*"] = on_level.indices.to_numpy()[folder_of]
    return levels
