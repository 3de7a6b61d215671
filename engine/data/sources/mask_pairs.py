"""Joins images with their masks, from folders or from shards, and checks every pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....models.errors import InputError, some_of
from ..decode.decoder import possible_sizes
from ..decode.files import DamagedSample, File
from ..decode.geotiff import require_same_place
from ..decode.mask_files import MaskReader
from ..decode.masks import MaskCoding, StoredMask
from ..decode.number_masks import NumberReader, StoredNumbers
from ..decode.volumes import USUAL_ORIENTATION, Volume, is_volume
from ..splits import Files, Labelled, Named, Sample, Splits, Subset, digest, number_names
from .indexing_progress import share_out_counted
from .mask_census import take_census
from .mask_values import choose_coding
from .number_census import number_coding, refuse_markers, take_number_census
from .source import Request

_MOST_SHOWN = 12  # of the values, in the summary
_RARE_SHARE_OF_VOLUMES = 1 / 3  # as in nnU-Net


@dataclass(frozen=True)
class MaskedImages(Labelled, Named):
    """Images or volumes with their masks, and what reading the masks has shown."""

    images: Files
    masks: Files
    labels: np.ndarray  # each mask's `Field.statistic`
    coding: MaskCoding
    max_pixels: int
    sizes: np.ndarray  # [images, sides]
    spacings: np.ndarray  # [images, sides], in millimetres; 1 for an image
    rare_share: float  # of the training windows, which are drawn at `places`
    places: dict[int, np.ndarray]  # by image: rows of a class, and a fraction of each side

    @property
    def are_volumes(self) -> bool:
        return self.sizes.shape[1] == 3

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Sample:
        sample = self.images[index]
        del sample[self.images.key]
        stored = StoredMask if self.coding.values else StoredNumbers
        sample["mask"] = stored(self.masks.path(index), self.coding, self.max_pixels)
        return sample

    def name(self, index: int) -> str:
        return self.images.name(index)

    def identifier(self, index: int) -> str:
        return self.images.identifier(index)

    def known_sizes(self) -> np.ndarray | None:
        return self.images.known_sizes()


class _Pair(NamedTuple):
    census: Any  # of classes or of numbers
    spacing: tuple[float, ...]


_Usable = dict[int, _Pair]  # a split's pairs that can be read, by their index


def with_masks(
    request: Request, images: Sequence[Files], masks: Sequence[Files], origins: Sequence[str], notes: list[str]
) -> Splits:
    """Returns the splits of these images and masks, which are given for training alone or for both splits.

    Every mask is read once here, so that a mistake shows before the first step. All ranks call this.
    """
    data = request.data
    has_numbers = request.fields.main.has_units
    first = images[0].path(0)
    rare_share = data.rare_class_windows
    if rare_share is None:
        rare_share = _RARE_SHARE_OF_VOLUMES if is_volume(first) and not has_numbers else 0.0
    usable: list[_Usable] = []
    skipped = []
    for split_images, split_masks in zip(images, masks, strict=True):
        inspect = partial(_inspect, request, split_images, split_masks, first, rare_share > 0 and not usable)
        results = share_out_counted(request.world, inspect, range(len(split_images)), "reading", "masks")
        usable.append({index: result for index, result in enumerate(results) if isinstance(result, _Pair)})
        if not usable[-1]:
            raise InputError(f"no image has a mask that can be read: {results[0]}")
        skipped += [f"skipped: {result}" for result in results if isinstance(result, str)]
    censuses = [[pair.census for pair in pairs.values()] for pairs in usable]
    coding, names = _of_numbers(request, censuses) if has_numbers else choose_coding(censuses, data, request.coding)

    samples = []
    for split_images, split_masks, pairs, found in zip(images, masks, usable, censuses, strict=True):
        by_image = partial(_by_image, len(split_images), pairs)
        labels = by_image([census.moments if has_numbers else census.pixels(coding) for census in found])
        sizes = by_image([census.size for census in found])
        spacings = by_image([pair.spacing for pair in pairs.values()])
        places = {
            index: pair.census.places_by_class(coding)
            for index, pair in pairs.items()
            if rare_share and not has_numbers
        }
        masked = MaskedImages(
            split_images, split_masks, labels, coding, data.max_pixels, sizes, spacings, rare_share, places
        )
        samples.append(Subset(masked, np.array(list(pairs))))
        if len(samples) == 1 and not has_numbers:
            notes = [_values_note(coding, names, labels.sum(0)), *notes]
    splits = request.split(samples[0], samples[1] if len(samples) > 1 else None, names, origins)
    return replace(splits, fingerprint=_fingerprint(images, usable), notes=notes + skipped, coding=coding)


def _inspect(request: Request, images: Files, masks: Files, first: File, finds_places: bool, index: int) -> _Pair | str:
    """Returns what a pair's files show, or the damage for which the pair is skipped."""
    data = request.data
    image = images.path(index)
    mask = masks.path(index)
    for file in (image, mask):
        if is_volume(file) != is_volume(first):
            raise InputError(
                f"of {first} and {file}, only one is a NIfTI volume. Images and masks must be of one kind."
            )
    orientation = data.orientation or USUAL_ORIENTATION
    try:
        sizes, spacing = _geometry(image, mask, orientation, data.max_pixels)
        if request.fields.main.has_units:
            reader = NumberReader(mask, data.max_pixels, max(sizes, key=min), orientation)
            census: Any = take_number_census(mask, reader, number_coding(data, request.coding))
        else:
            census = take_census(MaskReader(mask, data.max_pixels, orientation), finds_places)
        if census.size not in sizes:
            height, width = max(sizes, key=min)
            turned = " as a viewer shows it, after any EXIF rotation" if census.size == (width, height) else ""
            raise DamagedSample(
                f"{mask} is {census.size[1]}x{census.size[0]}, and its image is {width}x{height}{turned}"
            )
        if not is_volume(image) and (request.settled is None or request.settled.is_strict):
            require_same_place(image, mask, census.size)
    except DamagedSample as damage:
        if data.skip_damaged:
            return str(damage)
        raise damage.refusal() from None
    return _Pair(census, spacing)


def _geometry(image: File, mask: File, orientation: str, max_pixels: int) -> tuple[list[Any], tuple[float, ...]]:
    """Returns the sizes that an image may have, and its spacing. A volume's mask must lie on its grid."""
    if not (isinstance(image, Path) and isinstance(mask, Path) and is_volume(image)):
        return possible_sizes(image, max_pixels), (1.0, 1.0)
    volume = Volume(image, orientation, max_pixels)
    Volume(mask, orientation, max_pixels).require_grid_of(volume)
    return [volume.size], volume.spacing


def _of_numbers(request: Request, censuses: list[list[Any]]) -> tuple[MaskCoding, list[str]]:
    """Returns the coding of masks of numbers, and the numbers' names."""
    data = request.data
    first = censuses[0][0]
    count = len(first.moments)
    for census in (census for split in censuses for census in split):
        if len(census.moments) != count:
            raise InputError(
                f"{first.path} has {count} numbers for each pixel, and {census.path} has {len(census.moments)}"
            )
    coding = number_coding(data, request.coding)
    if data.ignore_value != "none" and request.coding is None:
        refuse_markers([census for split in censuses for census in split], coding.ignored)
    return coding, number_names(count)


def _by_image(images: int, pairs: _Usable, rows: list[Any]) -> np.ndarray:
    """Returns the usable pairs' rows as an array with one for every image."""
    found = np.array(rows)
    table = np.zeros((images, *found.shape[1:]), found.dtype)
    table[list(pairs)] = found
    return table


def _fingerprint(images: Sequence[Files], usable: list[_Usable]) -> str:
    """Returns a digest of the usable images' names, their masks' contents, and any further fields."""
    names = "".join(files.name(index) for files, pairs in zip(images, usable, strict=True) for index in pairs)
    checksums = np.array([pair.census.checksum for pairs in usable for pair in pairs.values()], dtype="<u4")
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
