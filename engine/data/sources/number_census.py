"""Reads a mask of numbers once, in parts, and refuses a value that may stand for "no data" or may be a measurement."""

import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ....models.errors import InputError
from ...config import DataConfig
from ..decode.extents import slabs
from ..decode.files import File
from ..decode.masks import MaskCoding
from ..decode.number_masks import NumberReader, moments_of, without_values
from ..unsettled import Unsettled

_EXTREMES = 4  # distinct values that are counted at either end
# A marker lies apart from the other values: by so many of their own steps, and by this share of their range.
_STEPS_APART = 10
_SHARE_APART = 0.01
_LEAST_SHARE = 0.001  # of the pixels, unless it is one of the usual markers
_USUAL_MARKERS = (-32768, -32767, -9999, -999, 65535)


@dataclass(frozen=True)
class NumberCensus:
    """What one mask of numbers holds."""

    path: File
    size: tuple[int, ...]
    moments: np.ndarray  # see `moments_of`
    extremes: Counter[float]  # how many pixels have each of the lowest and highest values
    checksum: int


def number_coding(data: DataConfig, trained: MaskCoding | None) -> MaskCoding:
    """Returns which values are left out: those that the config names, or else a trained model's."""
    given = data.ignore_value
    if given == "auto" and trained is not None:
        return trained
    values = [] if given in ("auto", "none") else given if isinstance(given, list) else [given]
    if any(isinstance(value, str) for value in values):
        raise InputError(f"data.ignore_value is {given}, and these masks hold numbers. Name those that mean no data.")
    return MaskCoding("numbers", [], values)


def take_number_census(path: File, reader: NumberReader, coding: MaskCoding) -> NumberCensus:
    moments = []
    extremes: Counter[float] = Counter()
    checksum = 0
    for extent in slabs(reader.size):
        numbers = without_values(reader.read(extent), coding.ignored)
        checksum = zlib.crc32(np.nan_to_num(numbers).data, checksum)
        moments.append(moments_of(numbers))
        values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        for end in (slice(_EXTREMES), slice(max(_EXTREMES, len(values) - _EXTREMES), None)):
            extremes.update(dict(zip(values[end].tolist(), counts[end].tolist(), strict=True)))
    return NumberCensus(path, reader.size, np.sum(moments, axis=0), extremes, checksum)


def refuse_markers(censuses: list[NumberCensus], ignored: list[float]) -> None:
    """Raises if the lowest or the highest value stands apart, as 0 and 65535 do in a depth camera's images.

    Once some values are `ignored`, only the usual markers are asked about.
    """
    pixels: Counter[float] = Counter()
    for census in censuses:
        pixels.update(census.extremes)
    values = sorted(pixels)
    if len(values) < 2 * _EXTREMES:
        return
    total = sum(census.moments[:, 0].sum() for census in censuses)
    markers = []
    for outermost, nearest, second in (values[:3], values[:-4:-1]):
        gap = abs(outermost - nearest)
        is_apart = gap > _STEPS_APART * abs(nearest - second) and gap > _SHARE_APART * (values[-2] - values[1])
        is_common = not ignored and pixels[outermost] > _LEAST_SHARE * total
        if is_apart and (outermost in _USUAL_MARKERS or is_common):
            markers.append(outermost)
    if not markers:
        return
    others = [value for value in values if value not in markers]
    shares = " and ".join(f"{marker:g} ({pixels[marker] / total:.2%})" for marker in markers)
    listed = [int(marker) if marker.is_integer() else float(f"{marker:.9g}") for marker in markers]
    raise Unsettled(
        f"the masks hold {shares}, far from their other values, {others[0]:g} to {others[-1]:g}. Is that a mark for "
        "no data, or a measurement?",
        [{"ignore_value": [*ignored, *listed]}, {"ignore_value": "none"}],
    )
