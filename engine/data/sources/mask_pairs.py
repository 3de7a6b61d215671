"""Joins images with their masks, from folders or from shards, and checks every pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ..decode.decoder import possible_sizes
from ..decode.files import DamagedSample
from ..decode.masks import MaskCoding, StoredMask
from ..splits import Files, Labelled, Named, Sample, Splits, Subset, digest
from .indexing_progress import share_out_counted
from .mask_values import Census, choose_coding, take_census
from .source import Request

_MOST_SHOWN = 12  # of the values, in the summary


@dataclass(frozen=True)
class MaskedImages(Labelled, Named):
    images: Files
    masks: Files
    labels: np.ndarray  # [images, classes]: pixels
    coding: MaskCoding
    max_pixels: int

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        sample = self.images[index]
        del sample[self.images.key]
        sample["mask"] = StoredMask(self.masks.path(index), self.coding, self.max_pixels)
        return sample

    def name(self, index: int) -> str:
        return self.images.name(index)

    def identifier(self, index: int) -> str:
        return self.images.identifier(index)

    def known_sizes(self) -> np.ndarray | None:
        return self.images.known_sizes()


def with_masks(
    request: Request, images: Sequence[Files], masks: Sequence[Files], origins: Sequence[str], notes: list[str]
) -> Splits:
    """Returns the splits of these images and masks, which are given for training alone or for both splits.

    Every mask is read once here, so that a mistake shows before the first step. All ranks call this.
    """
    data = request.data
    censuses: list[dict[int, Census]] = []  # for each split, by the index of each usable pair
    skipped = []
    for split_images, split_masks in zip(images, masks, strict=True):
        inspect = partial(_inspect, data, split_images, split_masks)
        results = share_out_counted(request.world, inspect, range(len(split_images)), "reading", "masks")
        usable = {index: result for index, result in enumerate(results) if isinstance(result, Census)}
        if not usable:
            raise InputError(f"no image has a mask that can be read: {results[0]}")
        censuses.append(usable)
        skipped += [f"skipped: {result}" for result in results if isinstance(result, str)]
    coding, names = choose_coding([list(usable.values()) for usable in censuses], data, request.coding)

    samples = []
    totals = []
    for split_images, split_masks, usable in zip(images, masks, censuses, strict=True):
        pixels = np.zeros((len(split_images), len(names)), dtype=np.int64)
        pixels[list(usable)] = [census.pixels(coding) for census in usable.values()]
        pairs = MaskedImages(split_images, split_masks, pixels, coding, data.max_pixels)
        samples.append(Subset(pairs, np.array(list(usable))))
        totals.append(pixels.sum(0))
    splits = request.split(samples[0], samples[1] if len(samples) > 1 else None, names, origins)
    notes = [_values_note(coding, names, totals[0]), *notes, *skipped]
    return replace(splits, fingerprint=_fingerprint(images, censuses), notes=notes, coding=coding)


def _inspect(data: DataConfig, images: Files, masks: Files, index: int) -> Census | str:
    """Returns the census of a pair's mask, or the damage for which the pair is skipped."""
    mask = masks.path(index)
    try:
        sizes = possible_sizes(images.path(index), data.max_pixels)
        census = take_census(mask, data.max_pixels)
        if census.size not in sizes:
            height, width = max(sizes, key=min)
            turned = " as a viewer shows it, after any EXIF rotation" if census.size == (width, height) else ""
            raise DamagedSample(
                f"{mask} is {census.size[1]}x{census.size[0]}, and its image is {width}x{height}{turned}"
            )
    except DamagedSample as damage:
        if data.skip_damaged:
            return str(damage)
        raise damage.refusal() from None
    return census


def _fingerprint(images: Sequence[Files], censuses: list[dict[int, Census]]) -> str:
    """Returns a digest of the usable images' names, their masks' contents, and any further fields."""
    names = "".join(files.name(index) for files, usable in zip(images, censuses, strict=True) for index in usable)
    checksums = np.array([census.checksum for usable in censuses for census in usable.values()], dtype="<u4")
    columns = [column.identity() for files in images for column in files.columns.values()]
    return digest([names.encode(errors="surrogateescape"), checksums.tobytes(), *columns])


def _values_note(coding: MaskCoding, names: list[str], pixels: np.ndarray) -> str:
    shares = []
    entries = list(zip(coding.values, names, pixels, strict=True))
    if len(entries) > _MOST_SHOWN:
        entries.sort(key=lambda entry: -entry[2])
    for value, name, count in entries:
        text = coding.spell(value)
        title = text if name == text else f"{text} {name}"
        shares.append(f"{title} {count / max(1, pixels.sum()):.1%}")
    ignored = ["all others"] if coding.ignores_rest else [coding.spell(value) for value in coding.ignored]
    ending = f"; ignored: {some_of(ignored, 12)}" if ignored else ""
    return f"mask values: {some_of(shares, _MOST_SHOWN)}{ending}"
