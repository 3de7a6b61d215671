"""The source `masks`: folders of images beside folders of their masks."""

import unicodedata
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ....models.errors import InputError, some_of
from ..splits import Files, Splits, digest
from .file_search import IMAGE_SUFFIXES, Walk, files_under, suffixes_for
from .indexing_progress import counted
from .mask_pairs import with_masks
from .source import Request, Source
from .split_names import TEST_NAMES, TRAINING_NAMES, VALIDATION_NAMES, folder_named, split_in

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
_MASK_ENDINGS = ("", "_mask", "-mask", "_seg", "_segmentation", "_label", "_gt")
_LAYOUT = "expected train/images, train/masks, val/images and val/masks, or images and masks alone"


class _Folders(NamedTuple):
    images: Path
    masks: Path


class MaskFolders(Source):
    has_split_paths = True
    fields = ("mask",)

    def open(self, request: Request) -> Splits:
        request.require_paths()
        images, masks, notes = request.world.on_first_rank(partial(_index, request))
        origins = [str(files.root) for files in images]
        if not request.fields:
            splits = request.split(images[0], images[1] if len(images) > 1 else None, [], origins)
            # Runs on these images alone have recorded a fingerprint without labels.
            return replace(splits, fingerprint=digest(files.names for files in images), notes=notes)
        for files in images:
            if not len(files):
                raise InputError(f"no image in {files.root} has a mask that can be read")
        return with_masks(request, images, masks, origins, notes)


def _index(request: Request) -> tuple[list[Files], list[Files], list[str]]:
    """Returns the images of each split, their masks in the same order, and notes for the user."""
    images = []
    masks = []
    notes: list[str] = []
    for folders in _split_folders(request):
        pairs = _match_by_name(folders, request.data.skip_damaged, notes)
        images.append(Files.of(folders.images, ((image, 0) for image, _ in pairs)))
        masks.append(Files.of(folders.masks, ((mask, 0) for _, mask in pairs)))
    return images, masks, notes


def _split_folders(request: Request) -> list[_Folders]:
    """Returns the folders of one split or of both."""
    data = request.data
    root = request.root
    if data.root is None and data.train is None:
        raise InputError(f"data.source masks needs data.root: {_LAYOUT}")
    train = _folders_of_split(root, data.train, TRAINING_NAMES)
    val = _folders_of_split(root, data.val, VALIDATION_NAMES)
    if train is None and (data.val or val is None):
        train = _folders_in(root)
    if train is None and val is None:
        raise InputError(f"{root} holds no folder of images beside one of masks: {_LAYOUT}")
    return [folders for folders in (train, val) if folders is not None]


def _folders_of_split(root: Path, given: str | None, names: tuple[str, ...]) -> _Folders | None:
    """Returns train/images and train/masks, or else images/train and masks/train, for a split with these names."""
    parent = root / given if given else folder_named(root, names)
    if parent is not None:
        folders = _folders_in(parent)
        may_lack_masks = not given and split_in(parent.name) in TEST_NAMES
        if folders is None and not may_lack_masks:
            raise InputError(f"{parent} should hold a folder of images and a folder of masks: {_LAYOUT}")
        return folders
    outer = _folders_in(root)
    if outer is None:
        return None
    images = folder_named(outer.images, names)
    masks = folder_named(outer.masks, names)
    return _Folders(images, masks) if images and masks else None


def _folders_in(parent: Path) -> _Folders | None:
    images = folder_named(parent, _IMAGE_FOLDERS)
    masks = folder_named(parent, _MASK_FOLDERS)
    return _Folders(images, masks) if images and masks else None


def _match_by_name(folders: _Folders, allow_missing: bool, notes: list[str]) -> list[tuple[str, str]]:
    """Returns each image with its mask, as paths below their folders."""
    images = _files_by_stem(folders.images, suffixes_for(folders.images, IMAGE_SUFFIXES), notes)
    masks = _files_by_stem(folders.masks, (*IMAGE_SUFFIXES, ".npy"), notes)
    if not images:
        raise InputError(f"{folders.images} holds no images")
    pairs = []
    missing = []
    for stem, image in images.items():
        # A name that another image has belongs to that image's mask.
        candidates = [stem + ending for ending in _MASK_ENDINGS if not ending or stem + ending not in images]
        found = next((candidate for candidate in candidates if candidate in masks), None)
        if found:
            pairs.append((image, masks.pop(found)))
        else:
            missing.append(image)
    if missing:
        others = f" Nor have {len(missing) - 1} more." if len(missing) > 1 else ""
        problem = f"{folders.images / missing[0]} has no mask of the same name in {folders.masks}.{others}"
        if not allow_missing:
            raise InputError(f"{problem} To pass over such images, set data.skip_damaged=true.")
        notes.append(f"skipped: {problem}")
    if masks:
        unmatched = [PurePosixPath(mask).name for mask in masks.values()]
        notes.append(f"masks without an image in {folders.masks}: {some_of(unmatched, 3)}")
    return pairs


def _files_by_stem(folder: Path, suffixes: tuple[str, ...], notes: list[str]) -> dict[str, str]:
    """Returns the paths below a folder, keyed by the path without its suffix."""
    files: dict[str, str] = {}
    walk = Walk()
    for name in counted(files_under(folder, suffixes, walk), f"indexing {folder.name}"):
        stem = unicodedata.normalize("NFC", str(PurePosixPath(name).with_suffix("")))
        if stem in files:
            raise InputError(
                f"{folder / files[stem]} and {folder / name} differ only in their ending, so neither can be matched"
            )
        files[stem] = name
    notes += walk.notes(folder)
    return files
