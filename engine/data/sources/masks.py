"""Folders of images beside folders of their masks."""

import unicodedata
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ..splits import Files, Splits, held_out_of
from .indexing_progress import counted
from .mask_pairs import digest, two_splits, with_masks
from .source import Request, Source
from .split_names import TEST_NAMES, TRAINING_NAMES, VALIDATION_NAMES, folder_named, split_in
from .file_search import IMAGE_SUFFIXES, Walk, files_under, suffixes_for

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
_MASK_ENDINGS = ("", "_mask", "-mask", "_seg", "_segmentation", "_label", "_gt")
_LAYOUT = "expected train/images, train/masks, val/images and val/masks, or images and masks alone"
Pair = tuple[Path, Path]  # an image and its mask, or their folders


class MaskFolders(Source):
    fields = ("mask",)

    def open(self, request: Request) -> Splits:
        request.require_paths()
        return _open_masks(request)


def _open_masks(request: Request) -> Splits:
    data = request.data
    world = request.world
    folders = world.on_first_rank(partial(_split_folders, data))
    pairs, notes = world.on_first_rank(partial(_pairs_of_splits, folders, data.skip_damaged))
    images, masks = (
        [_files(both[which], [pair[which] for pair in own]) for both, own in zip(folders, pairs, strict=True)]
        for which in (0, 1)
    )
    first, last = str(folders[0][0]), str(folders[-1][0])
    origins = (first, last) if folders[1:] else held_out_of(first, data.val_fraction)
    if not request.fields:
        fingerprint = digest([files.names for files in images])
        return Splits(*two_splits(images, data), [], fingerprint=fingerprint, notes=notes, origins=origins)
    if empty := [str(files.root) for files in images if not len(files)]:
        raise InputError(f"no image in {empty[0]} has a mask that can be read")
    return replace(with_masks(images, masks, data, world, request.coding, notes), origins=origins)


def _files(folder: Path, paths: list[Path]) -> Files:
    return Files.of(folder, ((str(path.relative_to(folder)), 0) for path in paths))


def _split_folders(data: DataConfig) -> list[Pair]:
    if data.root is None and data.train is None:
        raise InputError(f"data.source masks needs data.root: {_LAYOUT}")
    root = Path(data.root or ".").expanduser()

    def both(parent: Path) -> Pair | None:
        images, masks = folder_named(parent, _IMAGE_FOLDERS), folder_named(parent, _MASK_FOLDERS)
        return (images, masks) if images and masks else None

    def split(given: Any, names: tuple[str, ...]) -> Pair | None:
        parent = root / given if given else folder_named(root, names)
        if parent is not None:
            found = both(parent)
            if found is None and (given or split_in(parent.name) not in TEST_NAMES):  # those often come without masks
                raise InputError(f"{parent} should hold a folder of images and a folder of masks: {_LAYOUT}")
            return found
        if (whole := both(root)) is None:
            return None
        images, masks = (folder_named(folder, names) for folder in whole)  # images/train beside masks/train
        return (images, masks) if images and masks else None

    train, val = split(data.train, TRAINING_NAMES), split(data.val, VALIDATION_NAMES)
    train = train or (both(root) if data.val or val is None else None)
    if train is None and val is None:
        raise InputError(f"{root} holds no folder of images beside one of masks: {_LAYOUT}")
    return [pair for pair in (train, val) if pair is not None]


def _pairs_of_splits(folders: list[Pair], allow_missing: bool) -> tuple[list[list[Pair]], list[str]]:
    notes: list[str] = []
    return [_pairs(*pair, allow_missing, notes) for pair in folders], notes


def _pairs(image_folder: Path, mask_folder: Path, allow_missing: bool, notes: list[str]) -> list[Pair]:
    images = _by_stem(image_folder, suffixes_for(image_folder, IMAGE_SUFFIXES), notes)
    masks = _by_stem(mask_folder, (*IMAGE_SUFFIXES, ".npy"), notes)
    if not images:
        raise InputError(f"{image_folder} holds no images")
    pairs, missing = [], []
    for stem, image in images.items():
        spellings = [stem + ending for ending in _MASK_ENDINGS if not ending or stem + ending not in images]
        if found := next((spelling for spelling in spellings if spelling in masks), None):
            pairs.append((image, masks.pop(found)))
        else:
            missing.append(image)
    if missing:
        others = f" Nor have {len(missing) - 1} more." if len(missing) > 1 else ""
        problem = f"{missing[0]} has no mask of the same name in {mask_folder}.{others}"
        if not allow_missing:
            raise InputError(f"{problem} To pass over such images, set data.skip_damaged=true.")
        notes.append(f"skipped: {problem}")
    if masks:
        notes.append(f"masks without an image in {mask_folder}: {some_of([mask.name for mask in masks.values()], 3)}")
    return pairs


def _by_stem(folder: Path, suffixes: tuple[str, ...], notes: list[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in counted(files_under(folder, suffixes, walk := Walk()), f"indexing {folder.name}"):
        stem = unicodedata.normalize("NFC", str(PurePosixPath(name).with_suffix("")))
        if stem in found:
            raise InputError(
                f"{found[stem]} and {folder / name} differ only in their ending, so neither can be matched"
            )
        found[stem] = folder / name
    notes += walk.notes(folder)
    return found
