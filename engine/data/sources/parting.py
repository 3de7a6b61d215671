"""From an index of files to two splits that share none."""

import hashlib
import os
from pathlib import Path

import numpy as np

from ....models.parallel import World
from ..splits import Chosen, Files, Samples, Splits, held_out_of, hold_out
from .index_cache import Index


def splits_of(found: Index, fraction: float, world: World, may_repeat: bool) -> Splits:
    """If a file `may_repeat`, as in a list, all of its rows go to one side."""
    digest = hashlib.sha256()
    for files in (found.train, found.val):
        digest.update(files.names + files.labels.tobytes() if files else b"")
    train, notes, origins = found.train or Files.of(Path(), []), [], found.origins
    parts: tuple[Samples, Samples]
    if not found.val:
        firsts = world.on_first_rank(lambda: _first_mentions([train])) if may_repeat else np.arange(len(train))
        parts, origins = _held_out(train, firsts, fraction), held_out_of(origins[0], fraction)
        if repeated := int((firsts != np.arange(len(train))).sum()):
            notes.append(f"{repeated:,} rows name a file again. All rows of a file are in one split")
    else:
        parts, both = (train, found.val), [train, found.val]
        if may_repeat:
            is_own = world.on_first_rank(lambda: _first_mentions(both)[len(train) :] >= len(train))
            if not is_own.any():
                notes.append("every validation file is a training file too, so the scores say nothing of new images")
            elif not is_own.all():
                parts = (train, Chosen(found.val, np.flatnonzero(is_own)))
                notes.append(f"left out of validation, since they are training files too: {(~is_own).sum():,}")
    fingerprint = digest.hexdigest()[:16]
    notes = [*found.notes, *notes]
    return Splits(parts[0], parts[1], found.classes, None, fingerprint, notes, origins=origins, folders=found.folders)


def _held_out(files: Files, firsts: np.ndarray, fraction: float) -> tuple[Chosen, Chosen]:
    distinct = np.flatnonzero(firsts == np.arange(len(files)))
    is_held = np.isin(firsts, distinct[hold_out(files, files.labels[distinct], fraction)[1].indices])
    return Chosen(files, np.flatnonzero(~is_held)), Chosen(files, np.flatnonzero(is_held))


def _first_mentions(lists: list[Files]) -> np.ndarray:
    """For each row of the lists, one after the other, the first that names the same file."""
    paths = (
        os.path.normpath(os.path.join(root, files.name(index)))
        for files, root in ((files, os.path.realpath(files.root)) for files in lists)
        for index in range(len(files))
    )
    _, firsts, inverse = np.unique(np.fromiter(map(hash, paths), np.int64), return_index=True, return_inverse=True)
    return firsts[inverse]
