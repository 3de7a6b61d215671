"""Counts the values in all masks, and decides which are classes and which is ignored."""

import zlib
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import cast

import numpy as np

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ..decode.files import File
from ..decode.masks import GREY, MOST_CLASSES, WHITE, MaskCoding, MaskFile, ValueKind

_MOST_VALUES_PER_MASK = 4096
_MOST_UNNAMED_COLOURS = 64
# Values this far apart are shades that were chosen to be seen. 255 may then be one of them.
_SHADES_APART = 20


@dataclass(frozen=True)
class Census:
    """The distinct values in one mask file, and how many pixels have each."""

    path: File
    size: tuple[int, int]
    found: MaskFile  # with each value once
    counts: np.ndarray
    checksum: int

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
            elif value != coding.ignored:
                raise coding.unknown_value_error(self.path, value)
        return pixels


def take_census(path: File, max_pixels: int) -> Census:
    """Reads a mask, and counts its values."""
    file = MaskFile.open(path, max_pixels)
    stored = file.colours if file.numbers is None else file.numbers
    assert stored is not None
    if stored.dtype == np.uint8:  # far quicker than sorting
        counts = np.bincount(stored.ravel())
        values = np.flatnonzero(counts)
        counts = counts[values]
    else:
        values, counts = np.unique(stored, return_counts=True)
    if len(values) > _MOST_VALUES_PER_MASK:
        raise InputError(f"{path} has {len(values):,} different values, and so is a picture and not a mask")
    found = MaskFile(None, values) if file.numbers is None else MaskFile(values, None, file.palette)
    height, width = stored.shape
    checksum = zlib.crc32(np.ascontiguousarray(stored).data)
    return Census(path, (height, width), found, counts, checksum)


def choose_coding(
    splits: list[list[Census]], data: DataConfig, trained: MaskCoding | None
) -> tuple[MaskCoding, list[str]]:
    """Returns the coding and the class names: from the config, else a trained model, else the training masks."""
    everything = [census for split in splits for census in split]
    if data.mask_values:
        coding = _as_listed(data, everything)
    else:
        coding = trained or _as_found(splits[0], _value_kind(everything), data)
    if coding.reading == "numbers":
        coding = _with_palette(coding, everything)
    if len(coding.values) > MOST_CLASSES:
        raise InputError(f"the masks have {len(coding.values):,} values, past the limit of {MOST_CLASSES:,} classes")
    if data.classes and len(data.classes) != len(coding.values):
        raise InputError(f"data.classes has {len(data.classes)} names, for {len(coding.values)} values of the masks")
    return coding, list(data.classes) or [coding.spell(value) for value in coding.values]


def _with_palette(coding: MaskCoding, censuses: list[Census]) -> MaskCoding:
    """Returns the coding with each class's colour. Refuses masks that give a trained model's colours other indices."""
    with_palette = [census for census in censuses if census.found.palette is not None]
    if not with_palette:
        return coding
    if coding.palette is None:
        colours = dict(enumerate(cast(np.ndarray, with_palette[0].found.palette).tolist()))
        for census in with_palette:
            colours |= zip(census.values("numbers"), census.values("colours"), strict=True)
        palette = [colours.get(value, 0) for value in coding.values]
        return replace(coding, palette=palette) if len(set(palette)) == len(palette) else coding
    indices = dict(zip(coding.palette, coding.values, strict=True))
    for census in with_palette:
        for index, colour in zip(census.values("numbers"), census.values("colours"), strict=True):
            if index != coding.ignored and indices.get(colour, index) != index:
                listing = ", ".join(f'"#{one:06x}"' for one in coding.palette[:8])
                raise InputError(
                    f"{census.path} gives #{colour:06x} the index {index}, and the training masks gave it "
                    f"{indices[colour]}. Set data.mask_values to the classes' indices here, or to "
                    f"their colours: {listing}."
                )
    return coding


def _value_kind(censuses: list[Census]) -> ValueKind:
    """Returns what counts as a value. Editors renumber palettes, so indices count only if all files agree on them."""
    if any(census.found.numbers is None for census in censuses):
        return "colours"
    with_palette = [census for census in censuses if census.found.palette is not None]
    entries = {
        entry
        for census in with_palette
        for entry in zip(census.values("numbers"), census.values("colours"), strict=True)
    }
    indices = {index for index, _ in entries}
    is_grey = all(colour % GREY == 0 for _, colour in entries)
    if len(indices) < len(entries):
        return "shades" if is_grey else "colours"
    return "shades" if entries and is_grey and len(with_palette) < len(censuses) else "numbers"


def _number(value: int | str, reading: ValueKind) -> int:
    """Returns a value from the config as `MaskCoding` holds it."""
    if isinstance(value, str) and reading != "colours":
        raise InputError(f"data.ignore_value is the colour {value}, and the masks hold numbers")
    if isinstance(value, str):
        return int(value[1:], 16)
    return value * GREY if reading == "colours" else value


def _as_listed(data: DataConfig, censuses: list[Census]) -> MaskCoding:
    """Returns the coding that data.mask_values lists."""
    reading = "colours" if any(isinstance(value, str) for value in data.mask_values) else _value_kind(censuses)
    values = [_number(value, reading) for value in data.mask_values]
    if data.ignore_value == "auto":
        ignored = WHITE if reading != "colours" and WHITE not in values else None
    else:
        ignored = None if data.ignore_value == "none" else _number(data.ignore_value, reading)
    if len({*values, ignored}) <= len(values):
        raise InputError("data.mask_values and data.ignore_value name a value twice")
    return MaskCoding(reading, values, ignored)


def _as_found(censuses: list[Census], reading: ValueKind, data: DataConfig) -> MaskCoding:
    """Returns the coding whose classes are the values in these masks, or raises InputError if that is doubtful."""
    files_with = Counter(value for census in censuses for value in set(census.values(reading)))
    if data.ignore_value != "auto":
        ignored = None if data.ignore_value == "none" else _number(data.ignore_value, reading)
    else:
        ignored = (
            None if reading == "colours" else _default_ignored(censuses, reading, sorted(files_with), data.classes)
        )
    coding = MaskCoding(reading, sorted(files_with.keys() - {ignored}), ignored)
    values = coding.values
    named = len(data.classes)
    listing = some_of([coding.spell(value) for value in values], 8)
    if reading == "colours":
        if len(values) > _MOST_UNNAMED_COLOURS:
            raise InputError(
                f"the masks have {len(values):,} colours, as if their edges were smoothed. If each is a class, list "
                "them in data.mask_values."
            )
        if named and not (named == len(values) == 2 and values[0] == 0):
            raise InputError(f"list the colours of data.classes in data.mask_values. The masks have {listing}.")
    elif named and named != len(values):
        return MaskCoding(reading, list(range(named)), ignored)  # a value beyond them is named with its file
    elif named and values[-1] >= named and values[0] == 0 and _has_a_stray(values, files_with):
        return MaskCoding(reading, list(range(named)), ignored)
    elif not named and len(values) > 2 and _are_smoothed(censuses, reading):
        raise InputError(
            f"the masks are nearly all 0 and 255, with {len(values) - 2} other values, as if their edges were "
            "smoothed. Threshold them, or list the classes in data.mask_values."
        )
    if len(values) < 2:
        raise InputError(f"the training masks hold only the value {listing or ignored}, so there is nothing to learn")
    return coding


def _default_ignored(censuses: list[Census], reading: ValueKind, values: list[int], names: list[str]) -> int | None:
    """Returns 255, or None if that is a class. Raises InputError if it could be either."""
    others = [value for value in values if value != WHITE]
    if len(names) > WHITE or values[-1] > WHITE:
        return None
    if WHITE not in values:
        return WHITE
    if others == [0] and len(names) in (0, 2):
        return None
    if others == [0, 1] and not any({1, WHITE} <= set(census.values(reading)) for census in censuses):
        one = next(census.path for census in censuses if 1 in census.values(reading))
        white = next(census.path for census in censuses if WHITE in census.values(reading))
        raise InputError(
            f"{one} holds 1 and {white} holds 255, and no mask has both. If they mean the same, make them alike. "
            "If 255 is to be ignored, set data.ignore_value=255."
        )
    if _are_smoothed(censuses, reading) and len(others) > 2:
        return None
    if others and all(later - earlier >= _SHADES_APART for earlier, later in pairwise(values)):
        if len(names) in (len(values), len(others)):
            return None if len(names) == len(values) else WHITE
        raise InputError(
            f"the masks hold {some_of(list(map(str, values)), 8)}. Is 255 a class, or to be ignored? "
            "Set data.ignore_value to none or to 255."
        )
    return WHITE


def _has_a_stray(values: list[int], files_with: Counter[int]) -> bool:
    """Returns whether the values are 0, 1, ... and one more in a single file, which is a mistake and no class."""
    return values[:-1] == list(range(len(values) - 1)) and len(values) > 2 and files_with[values[-1]] == 1


def _are_smoothed(censuses: list[Census], reading: ValueKind) -> bool:
    """Returns whether the masks look like black and white with anti-aliased edges."""
    pixels: Counter[int] = Counter()
    for census in censuses:
        pixels.update(dict(zip(census.values(reading), census.counts.tolist(), strict=True)))
    is_near_white = any(WHITE - _SHADES_APART * 3 < value < WHITE for value in pixels)
    return is_near_white and len(pixels) > 5 and pixels[WHITE] > 0 and pixels[0] + pixels[WHITE] > 0.7 * pixels.total()
