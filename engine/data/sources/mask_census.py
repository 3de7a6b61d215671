"""Reads a mask of classes once, in parts: which values it has, where they lie, and how neighbours relate."""

import zlib
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ....models.errors import InputError
from ..decode.extents import slabs
from ..decode.files import File
from ..decode.mask_files import NUMBERS_ADVICE, WHITE, MaskFile, MaskReader, ValueKind
from ..decode.masks import MaskCoding

_MOST_VALUES_PER_MASK = 4096
_PLACES = 8  # of each value, in each part of a mask
_FEWEST_VALUES_FOR_PAIRS = 4
_LINES_PER_SAMPLED = 8
_LEAST_CORRELATION = 0.7  # of unequal neighbours
_MOST_UNEQUAL = 0.9  # of all neighbours


@dataclass(frozen=True)
class Census:
    """The distinct values in one mask file, and how many pixels have each."""

    path: File
    size: tuple[int, ...]
    found: MaskFile  # with each value once
    counts: np.ndarray
    checksum: int
    pair_sums: np.ndarray  # see `_pair_sums`
    places: np.ndarray  # rows of a value's position in `found`, and a fraction of each side

    def values(self, reading: ValueKind) -> list[int]:
        values = self.found.values(reading)
        if values is None:
            raise InputError(f"{self.path} is in colour, and numbers were expected. See data.mask_values.")
        return values.tolist()

    def pixels(self, coding: MaskCoding) -> np.ndarray:
        """Returns the number of pixels in each class."""
        pixels = np.zeros(len(coding.values), dtype=np.int64)
        for value, count in zip(self.values(coding.reading), self.counts, strict=True):
            if value in coding.values:
                pixels[coding.values.index(value)] += count
            elif not coding.ignores(value):
                raise coding.unknown_value_error(self.path, value)
        return pixels

    def places_by_class(self, coding: MaskCoding) -> np.ndarray:
        """Returns `places` with classes in the first column, and without ignored values."""
        classes = coding.decode(self.found, self.path)[self.places[:, 0].astype(int)]
        return np.column_stack([classes, self.places[:, 1:]])[classes >= 0]


def take_census(reader: MaskReader, finds_places: bool) -> Census:
    """Reads a mask, and counts its values."""
    pixels: Counter[int] = Counter()
    checksum = 0
    pair_sums = np.zeros(5)
    places = []
    for extent in slabs(reader.size):
        file = reader.read(extent)
        stored = np.ascontiguousarray(file.colours if file.numbers is None else file.numbers)
        values, counts = _counted(stored if file.hidden is None else stored[~file.hidden])
        pixels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        if len(pixels) > _MOST_VALUES_PER_MASK:
            raise InputError(
                f"{reader.path} has over {_MOST_VALUES_PER_MASK:,} different values, too many for classes. "
                f"{NUMBERS_ADVICE}"
            )
        checksum = zlib.crc32(stored.data, checksum)
        if file.numbers is not None and file.palette is None and len(values) >= _FEWEST_VALUES_FOR_PAIRS:
            pair_sums += _pair_sums(stored, file.no_data)
        for value in values.tolist() if finds_places else ():
            found = np.flatnonzero((stored == value) & (True if file.hidden is None else ~file.hidden))
            chosen = found[(2 * np.arange(_PLACES) + 1) * len(found) // (2 * _PLACES)]
            centres = np.transpose(np.unravel_index(chosen, stored.shape)) + [side.start + 0.5 for side in extent]
            places += [(value, fractions) for fractions in centres / reader.size]

    order = {value: position for position, value in enumerate(sorted(pixels))}
    values = np.array(list(order), np.int64)
    return Census(
        reader.path,
        reader.size,
        MaskFile(None, values) if file.numbers is None else replace(file, numbers=values, hidden=None),
        np.array([pixels[value] for value in order]),
        checksum,
        pair_sums,
        np.array([(order[value], *place) for value, place in places], np.float32).reshape(-1, 1 + len(reader.size)),
    )


def vary_like_numbers(censuses: list[Census]) -> bool:
    """Returns whether values rise and fall gradually, or change at most pixels. Classes form regions, in no order."""
    pairs, unequal, total, squares, products = np.sum([census.pair_sums for census in censuses], axis=0)
    if not unequal:
        return False
    mean = total / (2 * unequal)
    correlation = (products / unequal - mean**2) / (squares / (2 * unequal) - mean**2)
    return bool(correlation > _LEAST_CORRELATION or unequal > _MOST_UNEQUAL * pairs)


def _counted(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if stored.dtype != np.uint8:
        return np.unique(stored, return_counts=True)
    counts = np.bincount(stored.ravel())  # far quicker than sorting
    values = np.flatnonzero(counts)
    return values, counts[values]


def _pair_sums(values: np.ndarray, no_data: float | None) -> np.ndarray:
    """Returns the number of neighbouring pairs in some lines, and for unequal ones their number and three sums."""
    lines = values.reshape(-1, values.shape[-1])[::_LINES_PER_SAMPLED].astype(np.float64)
    is_value = (lines >= 0) & (lines != WHITE) & (lines != no_data)
    is_pair = is_value[:, 1:] & is_value[:, :-1]
    is_unequal = is_pair & (lines[:, 1:] != lines[:, :-1])
    left = lines[:, :-1][is_unequal]
    right = lines[:, 1:][is_unequal]
    return np.array([is_pair.sum(), len(left), (left + right).sum(), (left**2 + right**2).sum(), (left * right).sum()])
