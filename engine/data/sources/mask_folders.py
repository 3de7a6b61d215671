"""Folders of images beside folders of their masks."""

import hashlib
import unicodedata
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ....models.errors import InputError, some_of
from ....models.parallel import World
from ...config import DataConfig
from ..images import DamagedSample, image_size
from ..labels import LabelKind
from ..masks import MaskCoding, StoredMask
from ..splits import Files, Labelled, Samples, Splits, hold_out
from .folders import IMAGE_SUFFIXES, TRAINING_NAMES, VALIDATION_NAMES, files_under, folder_named
from .mask_values import Census, choose_coding, take_census

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
_MASK_ENDINGS = ("", "_mask", "-mask", "_seg", "_segmentation", "_label", "_gt")
_LAYOUT = "expected train/images, train/masks, val/images and val/masks, or images and masks alone"
Pair = tuple[Path, Path]  # an image and its mask, or their folders


@dataclass(frozen=True)
class MaskedImages(Labelled):
    images: Files
    masks: Files
    labels: np.ndarray  # [images, classes]: pixels
    coding: MaskCoding
    max_pixels: int

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Path, StoredMask]:
        return self.images[index][0], StoredMask(self.masks[index][0], self.coding, self.max_pixels)


def open_masks(data: DataConfig, world: World, kind: LabelKind, coding: MaskCoding | None) -> Splits:
    """Every mask is read once here, by one of the ranks, so that a mistake shows before the first step."""
    folders = world.on_first_rank(partial(_split_folders, data))
    pairs, notes = world.on_first_rank(partial(_pairs_of_splits, folders, data.skip_damaged))
    if kind == "none":
        splits: list[Any] = [
            _files(folder[0], [image for image, _ in own]) for folder, own in zip(folders, pairs, strict=True)
        ]
        return Splits(*_parts(splits, data), [], fingerprint=_digest([files.names for files in splits]), notes=notes)

    censuses: list[list[Census]] = []
    for number, own in enumerate(pairs):
        results = world.share_out(partial(_inspect, data), own)
        notes += [f"skipped: {result}" for result in results if isinstance(result, str)]
        pairs[number] = [pair for pair, result in zip(own, results, strict=True) if isinstance(result, Census)]
        censuses.append([result for result in results if isinstance(result, Census)])
        if not pairs[number]:
            raise InputError(f"no image in {folders[number][0]} has a mask that can be read")
    coding, names = choose_coding(censuses, data, coding)
    splits = [
        MaskedImages(
            _files(images, [image for image, _ in own]),
            _files(masks, [mask for _, mask in own]),
            np.stack([census.pixels(coding) for census in taken]),
            coding,
            data.max_pixels,
        )
        for (images, masks), own, taken in zip(folders, pairs, censuses, strict=True)
    ]
    pixels = splits[0].labels.sum(0)
    shares = [
        f"{coding.spell(value)}{'' if name == coding.spell(value) else f' {name}'} {count / max(1, pixels.sum()):.1%}"
        for value, name, count in zip(coding.values, names, pixels, strict=True)
    ]
    ignored = "" if coding.ignored is None else f"; {coding.spell(coding.ignored)} is ignored"
    notes.insert(0, f"mask values: {some_of(shares, 12)}{ignored}")
    checksums = np.array([census.checksum for taken in censuses for census in taken], dtype="<u4")
    fingerprint = _digest([*(split.images.names for split in splits), checksums.tobytes()])
    return Splits(*_parts(splits, data), names, fingerprint=fingerprint, notes=notes, coding=coding)


def _parts(splits: list[Samples], data: DataConfig) -> tuple[Samples, Samples]:
    if len(splits) == 2:
        return splits[0], splits[1]
    return hold_out(splits[0], np.zeros(len(splits[0])), data.val_fraction)


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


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
            if found is None and (given or parent.name.lower() != "test"):  # test images often come without masks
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
    images, masks = _by_stem(image_folder, IMAGE_SUFFIXES), _by_stem(mask_folder, (*IMAGE_SUFFIXES, ".npy"))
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


def _by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in files_under(folder, suffixes):
        stem = unicodedata.normalize("NFC", str(PurePosixPath(name).with_suffix("")))
        if stem in found:
            raise InputError(
                f"{found[stem]} and {folder / name} differ only in their ending, so neither can be matched"
            )
        found[stem] = folder / name
    return found


def _inspect(data: DataConfig, pair: Pair) -> Census | str:
    """The damage, if the pair is to be skipped."""
    image, mask = pair
    try:
        (height, width), census = image_size(image, data.max_pixels), take_census(mask, data.max_pixels)
        if census.size != (height, width):
            turned = " as a viewer shows it, after any EXIF rotation" if census.size == (width, height) else ""
            sizes = f"{census.size[1]}x{census.size[0]}, and its image is {width}x{height}"
            raise DamagedSample(f"{mask} is {sizes}{turned}")
    except DamagedSample as damage:
        if data.skip_damaged:
            return str(damage)
        raise damage.refusal() from None
    return census
