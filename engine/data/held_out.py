"""Records the held-out files by name, so that they stay the same when other files are added or removed."""

import base64
import hashlib
from dataclasses import replace

import numpy as np

from .splits import Named, Samples, Splits, Subset, split_by


def is_held_out(splits: Splits) -> bool:
    """Returns whether the validation samples were split off from the training data."""
    if not isinstance(splits.train, Subset) or not isinstance(splits.val, Subset):
        return False
    return splits.train.samples is splits.val.samples


def held_out_names(splits: Splits) -> str | None:
    """Returns the hashed names of the held-out files as base64, or None if there are no such files."""
    if not _holds_out_files(splits):
        return None
    return base64.b64encode(np.unique(_hashed_names(splits.val)).tobytes()).decode()


def with_held_out(splits: Splits, names: str) -> Splits:
    """Returns splits that hold out exactly these files, and train on all others."""
    if not _holds_out_files(splits):
        return splits
    assert isinstance(splits.train, Subset)
    whole = splits.train.samples
    is_held = np.isin(_hashed_names(whole), np.frombuffer(base64.b64decode(names), "<u8"))
    train, val = split_by(whole, is_held)
    return replace(splits, train=train, val=val)


def _holds_out_files(splits: Splits) -> bool:
    return is_held_out(splits) and splits.shards is None and _name(splits.train, 0) is not None


def _hashed_names(samples: Samples) -> np.ndarray:
    names = (str(_name(samples, index)).encode(errors="surrogateescape") for index in range(len(samples)))
    return np.frombuffer(b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names), "<u8")


def _name(samples: Samples, index: int) -> str | None:
    if index >= len(samples):
        return None
    if isinstance(samples, Subset):
        return _name(samples.samples, int(samples.indices[index]))
    return samples.name(index) if isinstance(samples, Named) else None
