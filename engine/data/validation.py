"""Chooses the validation samples, so that none is trained on, and finds a run's own again by their bytes."""

import base64
import os
from dataclasses import replace

import numpy as np

from ...models.checkpoint import SplitRecord
from ...models.errors import InputError
from ...models.parallel import World
from ..config import DataConfig
from .contents import CONTENTS, find_copies, name_hashes, read_contents
from .groups import group_hashes
from .splits import Files, Joined, Named, Samples, Splits, Subset, is_held, known_labels, unwrapped, where

_ALL_ARE_COPIES = "every scored image is a training image too, so the scores say nothing of new images"


def choose_validation(splits: Splits, data: DataConfig, world: World) -> Splits:
    """Returns splits that share no file and no group, with what a run records of them. All ranks call this."""
    pool = splits.train
    groups = group_hashes(pool, data.group)
    if not splits.is_held_out:
        if data.fold is not None:
            ready = splits.origins[1] or data.source
            raise InputError(f"data.fold holds out a part of the training data, and {ready} is a ready split")
        return without_training_images(splits, data, world)
    held = _held(pool, groups, data)
    splits = _divided(splits, held, ~held, data)
    if not _has_names(pool):
        return splits
    held_groups = np.empty(0, np.uint64) if groups is None else np.unique(groups[held])
    is_new, splits = _new_images(splits, world)
    held[held] = is_new
    is_trained = ~held if groups is None else ~np.isin(groups, held_groups)
    return replace(splits, train=where(pool, is_trained), val=where(pool, held), val_groups=_encoded(held_groups))


def without_training_images(splits: Splits, data: DataConfig, world: World, seen: str | None = None) -> Splits:
    """Returns splits whose `val` lacks the training images, their groups, and the files in the record `seen`."""
    if not _has_names(splits.val) or not _has_names(splits.train):
        return splits
    training_groups = group_hashes(splits.train, data.group)
    groups = group_hashes(splits.val, data.group)
    if training_groups is not None and groups is not None:
        is_apart = ~np.isin(groups, training_groups)
        if not is_apart.any():
            raise InputError(f"every group in {splits.origins[1]} is in the training data too. See data.group.")
        notes = _counted(~is_apart, "not scored, since their group is in the training data")
        splits = replace(splits, val=where(splits.val, is_apart), notes=splits.notes + notes)
    is_new, splits = _new_images(splits, world, _decoded(seen or "", CONTENTS)["whole"])
    return replace(splits, val=where(splits.val, is_new))


def derive_validation(splits: Splits, data: DataConfig, record: SplitRecord, world: World) -> Splits:
    """Returns the splits of a run that recorded no files, which knew copies only by their paths, and no groups."""
    if splits.is_held_out:
        held = _held(splits.train, None, data, joins_rows=record.groups_rows)
        splits = _divided(splits, held, ~held, data)
    elif record.groups_rows and type(splits.train) is type(splits.val) is Files:
        is_new = ~np.isin(_path_hashes(splits.val), _path_hashes(splits.train))
        splits = replace(splits, val=where(splits.val, is_new | ~is_new.any()))
    if not _has_names(splits.val):
        return splits
    if splits.is_held_out and np.isin(name_hashes(splits.val), name_hashes(splits.train)).any():
        return splits  # a record of files cannot say that one is on both sides
    return replace(splits, val_files=_encoded(np.unique(read_contents(splits.val, world))), shares_images=True)


def restore_validation(splits: Splits, data: DataConfig, record: SplitRecord, world: World) -> Splits:
    """Returns splits that validate on the record's files wherever they now lie, and on no others."""
    recorded = _decoded(record.val_files or "", CONTENTS)
    home = splits.train if splits.is_held_out else splits.val
    is_same_list = splits.fingerprint == record.val_fingerprint
    named = np.flatnonzero(np.isin(name_hashes(home), recorded["name"]))
    contents = read_contents(Subset(home, named), world)
    is_intact = np.isin(contents["whole"], recorded["whole"])
    lost = np.setdiff1d(recorded["whole"], contents["whole"])

    is_scored = np.zeros(len(splits.train) + len(splits.val), dtype=bool)  # the training samples come first
    is_barred = is_scored.copy()  # from training
    home_start = 0 if splits.is_held_out else len(splits.train)
    is_scored[home_start + named[is_intact]] = True
    if len(lost) or not (is_same_list or record.shares_images):
        moved = []
        for start, part in ((0, splits.train), (len(splits.train), splits.val)):
            if len(part) and (part is home or not record.shares_images):
                copies, wholes = find_copies(part, recorded, world)
                is_scored[start + copies[np.isin(wholes, lost)]] = True
                is_barred[start + copies] = not record.shares_images
                moved.append(wholes)
        lost = np.setdiff1d(lost, np.concatenate(moved or [lost[:0]]))
    # Other bytes under a recorded name are a repair, unless the list has changed too. Then they may be anything.
    is_rewritten = ~is_intact & np.isin(contents["name"], recorded["name"][np.isin(recorded["whole"], lost)])
    (is_scored if is_same_list else is_barred)[home_start + named[is_rewritten]] = True

    from_train, from_val = np.split(is_scored, [len(splits.train)])
    is_trained = ~(from_train | is_barred[: len(splits.train)])
    groups = group_hashes(splits.train, data.group)
    if groups is not None:
        is_trained &= ~np.isin(groups, _decoded(record.val_groups, np.dtype("<u8")))
    if len(recorded) and not is_scored.any():
        raise InputError(
            f"none of the run's {len(recorded):,} validation files is in the data any more. To score other data, name "
            "it with --data. To train on with it, add data.val to checkpoint.allow_changes."
        )
    notes = _counted(~from_val, "not scored, since they are new to the run or copies of training images")
    notes += _counted(~is_trained & ~from_train, "not used, since they are related to validation files")
    splits = replace(splits, val_files=record.val_files, val_groups=record.val_groups, notes=splits.notes + notes)
    splits = replace(splits, val_fingerprint=record.val_fingerprint, shares_images=record.shares_images)
    if splits.is_held_out:
        return _divided(splits, from_train, is_trained, data)
    val = where(splits.val, from_val)
    if from_train.any():
        val = Joined(val, where(splits.train, from_train))
    return replace(splits, train=where(splits.train, is_trained), val=val)


def _held(pool: Samples, groups: np.ndarray | None, data: DataConfig, joins_rows: bool = True) -> np.ndarray:
    """Returns whether each sample is held out. A group counts for the class of its first sample."""
    labels = known_labels(pool)
    if labels is None:
        labels = np.zeros(len(pool))
    named, indices = unwrapped(pool)
    if groups is None and joins_rows and isinstance(named, Named):
        groups = named.first_rows()[indices]
    if groups is None:
        return is_held(labels, data.val_fraction, data.fold_numbers)
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    in_order = np.argsort(firsts)
    is_group_held = np.zeros(len(firsts), dtype=bool)
    is_group_held[in_order] = is_held(labels[firsts[in_order]], data.val_fraction, data.fold_numbers)
    if data.group not in (None, "none") and (data.val_fraction or data.fold) and not is_group_held.any():
        raise InputError(f"data.group gives {len(firsts):,} groups, too few to hold one out and train on each class")
    return is_group_held[group_of]


def _divided(splits: Splits, held: np.ndarray, is_trained: np.ndarray, data: DataConfig) -> Splits:
    part = f"fold {data.fold}" if data.fold else f"{100 * data.val_fraction:g}% held out"
    key = "data.fold" if data.fold else "data.val_fraction"
    manner = "" if data.group in (None, "none") else f", in whole groups by {data.group}"
    origins = (splits.origins[0], f"{part} of {splits.origins[0]} ({key}){manner}")
    return replace(splits, train=where(splits.train, is_trained), val=where(splits.train, held), origins=origins)


def _new_images(splits: Splits, world: World, seen: np.ndarray | None = None) -> tuple[np.ndarray, Splits]:
    """Returns which validation samples are no copies of training images, and the splits with those as their record.

    If all are copies, that is taken as meant, as in a check that a model can overfit, and all count as new.
    """
    if not len(splits.val):
        return np.ones(0, dtype=bool), replace(splits, val_files="")
    contents = read_contents(splits.val, world)
    _, copies = find_copies(splits.train, contents, world)
    is_new = ~np.isin(contents["whole"], copies if seen is None else np.concatenate([copies, seen]))
    notes = _counted(~is_new, "not scored, since the same images are in another split")
    shares_images = not is_new.any()
    if shares_images:
        is_new[:] = True
        notes = [_ALL_ARE_COPIES]
    val_files = _encoded(np.unique(contents[is_new]))
    return is_new, replace(splits, val_files=val_files, shares_images=shares_images, notes=splits.notes + notes)


def _has_names(samples: Samples) -> bool:
    return isinstance(unwrapped(samples)[0], Named)


def _path_hashes(files: Samples) -> np.ndarray:
    assert isinstance(files, Files)
    root = os.path.realpath(files.root)
    paths = (os.path.normpath(os.path.join(root, files.name(index))) for index in range(len(files)))
    return np.fromiter(map(hash, paths), np.int64)


def _counted(is_meant: np.ndarray, what: str) -> list[str]:
    return [f"{what}: {np.count_nonzero(is_meant):,}"] if is_meant.any() else []


def _encoded(table: np.ndarray) -> str:
    return base64.b64encode(table.tobytes()).decode()


def _decoded(text: str, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)
