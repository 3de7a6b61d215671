"""Images with their masks, from folders or from shards."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ....models.errors import InputError, some_of
from ....models.parallel import World
from ...config import DataConfig
from ..decode.decoder import possible_sizes
from ..decode.files import DamagedSample
from ..decode.masks import MaskCoding, StoredMask
from ..splits import Chosen, Files, Labelled, Named, Sample, Samples, Splits, hold_out
from .indexing_progress import share_out_counted
from .mask_values import Census, choose_coding, take_census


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
        mask = StoredMask(self.masks.path(index), self.coding, self.max_pixels)
        return {"image": self.images.path(index), "mask": mask}

    def name(self, index: int) -> str:
        return self.images.name(index)


def with_masks(
    images: Sequence[Files],
    masks: Sequence[Files],
    data: DataConfig,
    world: World,
    coding: MaskCoding | None,
    notes: list[str],
) -> Splits:
    """For one split or two. Every mask is read once here, so that a mistake shows before the first step."""
    censuses: list[dict[int, Census]] = []
    for pair in zip(images, masks, strict=True):
        results = share_out_counted(world, partial(_inspect, data, *pair), range(len(pair[0])), "reading", "masks")
        notes = notes + [f"skipped: {result}" for result in results if isinstance(result, str)]
        censuses.append({index: result for index, result in enumerate(results) if isinstance(result, Census)})
        if not censuses[-1]:
            raise InputError(f"no image has a mask that can be read: {results[0]}")
    coding, names = choose_coding([list(taken.values()) for taken in censuses], data, coding)
    splits: list[Samples] = []
    for own_images, own_masks, taken in zip(images, masks, censuses, strict=True):
        pixels = np.zeros((len(own_images), len(names)), dtype=np.int64)
        pixels[list(taken)] = [census.pixels(coding) for census in taken.values()]
        splits.append(Chosen(MaskedImages(own_images, own_masks, pixels, coding, data.max_pixels), np.array([*taken])))
        if len(splits) == 1:
            notes = [_values_note(coding, names, pixels.sum(0)), *notes]
    checksums = np.array([census.checksum for taken in censuses for census in taken.values()], dtype="<u4")
    kept = [own.name(index) for own, taken in zip(images, censuses, strict=True) for index in taken]
    fingerprint = digest(["".join(kept).encode(errors="surrogateescape"), checksums.tobytes()])
    return Splits(*two_splits(splits, data), names, fingerprint=fingerprint, notes=notes, coding=coding)


def two_splits(splits: list[Any], data: DataConfig) -> tuple[Samples, Samples]:
    if len(splits) == 2:
        return splits[0], splits[1]
    return hold_out(splits[0], np.zeros(len(splits[0])), data.val_fraction)


def digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _values_note(coding: MaskCoding, names: list[str], pixels: np.ndarray) -> str:
    shares = [
        f"{coding.spell(value)}{'' if name == coding.spell(value) else f' {name}'} {count / max(1, pixels.sum()):.1%}"
        for value, name, count in zip(coding.values, names, pixels, strict=True)
    ]
    ignored = "" if coding.ignored is None else f"; {coding.spell(coding.ignored)} is ignored"
    return f"mask values: {some_of(shares, 12)}{ignored}"


def _inspect(data: DataConfig, images: Files, masks: Files, index: int) -> Census | str:
    """The damage, if the pair is to be skipped."""
    image, mask = images.path(index), masks.path(index)
    try:
        sizes, census = possible_sizes(image, data.max_pixels), take_census(mask, data.max_pixels)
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
