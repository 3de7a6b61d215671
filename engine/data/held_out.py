"""The files that a run holds out, by name, so that they stay the same when others are added or removed."""

import base64
import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from .splits import Chosen, Named, Samples, Splits


def is_held_out(splits: Splits) -> bool:
    """Returns whether the validation samples were split off from the training data."""
    train, val = splits.train, splits.val
    return isinstance(train, Chosen) and isinstance(val, Chosen) and train.samples is val.samples


def held_out_names(splits: Splits) -> str | None:
    """Returns the hashed names of the held-out files as base64, or None if there are no such files."""
    if not _holds_out_files(splits):
        return None
    return base64.b64encode(np.unique(_hashed_names(splits.val)).tobytes()).decode()


def with_held_out(splits: Splits, names: str) -> Splits:
    """Returns splits that hold out exactly these files. All others train."""
    if not _holds_out_files(splits):
        return splits
    assert isinstance(splits.train, Chosen)
    whole = splits.train.samples
    is_held = np.isin(_hashed_names(whole), np.frombuffer(base64.b64decode(names), "<u8"))
    return replace(splits, train=Chosen(whole, np.flatnonzero(~is_held)), val=Chosen(whole, np.flatnonzero(is_held)))


def _holds_out_files(splits: Splits) -> bool:
    return is_held_out(splits) and splits.shards is None and _name(splits.train, 0) is not None


def _hashed_names(samples: Samples) -> np.ndarray:
    names = (str(_name(samples, index)).encode(errors="surrogateescape") for index in range(len(samples)))
    return np.frombuffer(b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names), "<u8")


def _name(samples: Any, index: int) -> str | None:
    if index >= len(samples):
        return None
    if isinstance(samples, Chosen):
        return _name(samples.samples, int(samples.indices[index]))
    return samples.name(index) if isinstance(samples, Named) else None
