"""Measures the pixel values in a seeded sample of the training images, so that one range can serve them all."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.parallel import World, generator_for, host_generators_restored, reseed_host
from ...models.preprocessing import Preprocessing
from ..config import DataConfig
from .decode.clips import ClipReader
from .decode.decoder import Decoder, is_finished, possible_sizes
from .decode.files import DamagedSample, File, as_file
from .sources import source_for
from .splits import Samples

_FILES = 128
_FILES_FOR_SHAPE = 16
_FIRST_LOOK = 8  # samples of a Dataset, each of which costs a decoding even if it turns out to have 8 bits
_VALUES_PER_FILE = 2**15
_LEAST_DEVIATION = 1e-6  # as a share of the mean: less is lost in float32


@dataclass(frozen=True)
class Survey:
    """Random pixels of the sampled images that have more than 8 bits."""

    values: np.ndarray  # [pixels, bands], with NaN where there is no data
    extremes: np.ndarray  # each file's lowest and highest
    files: int
    types: list[str]  # the names of their dtypes

    def value_range(self) -> tuple[float, float]:
        """Returns the lowest and highest value, leaving out a few far beyond the rest, such as hot pixels or -9999."""
        distinct = np.unique(np.concatenate([self.values.ravel(), self.extremes]))
        distinct = distinct[np.isfinite(distinct)]
        if len(distinct) < 2:
            raise InputError(f"all pixels of {self.files} training images are alike or NaN. See data.value_range.")
        if len(distinct) > 4:
            one_percent = math.ceil(len(distinct) / 100)
            low = distinct[one_percent]
            high = distinct[-1 - one_percent]
            margin = high - low
            distinct = distinct[(distinct >= low - margin) & (distinct <= high + margin)]
        return float(f"{distinct[0]:.9g}"), float(f"{distinct[-1]:.9g}")

    def mean_and_std(self, value_range: tuple[float, float]) -> tuple[tuple[float, ...], ...]:
        """Returns each band's mean and standard deviation, on the scale of 0 to 1."""
        low, high = value_range
        scaled = (np.ma.masked_invalid(self.values).clip(low, high) - low) / (high - low)
        mean = scaled.mean(0).filled(0.5)
        std = scaled.std(0).filled(0)
        return tuple(mean.tolist()), tuple(np.where(std > _LEAST_DEVIATION * mean, std, 1).tolist())


@dataclass(frozen=True)
class _ImageValues:
    """Random pixels of one image, and its lowest and highest value if it has any."""

    name: str
    dtype: np.dtype
    values: np.ndarray
    extremes: list[float]


def survey_pixels(samples: Samples, architecture: Architecture, data: DataConfig, world: World) -> Survey | None:
    """Returns the survey, or None if all sampled images have 8 bits. All ranks call this, and share the reading."""
    source = source_for(data.source)
    if not source.may_have_deep_pixels:
        return None
    indices = generator_for("survey").permutation(len(samples))[:_FILES].tolist()
    measure = partial(_measure, samples, architecture, data)
    with host_generators_restored():
        if source.wraps_dataset and not any(world.share_out(measure, indices[:_FIRST_LOOK])):
            return None
        found = world.share_out(measure, indices)
    if found and all(isinstance(one, str) for one in found):
        raise InputError(str(found[0]))
    deep = [one for one in found if isinstance(one, _ImageValues)]
    if not deep:
        return None
    _refuse_two_scales(deep, data)
    return Survey(
        values=np.concatenate([one.values for one in deep]),
        extremes=np.concatenate([one.extremes for one in deep]),
        files=len(deep),
        types=sorted({one.dtype.name for one in deep}),
    )


def cropped_share(samples: Samples, shape: tuple[int, int], data: DataConfig, world: World) -> float:
    """Returns how much of a typical image a crop in this `shape` leaves out. All ranks call this."""

    def measure(index: int) -> float | None:
        reseed_host("survey", index)
        with suppress(DamagedSample):
            item = as_file(samples[index]["image"])
            if isinstance(item, File | Image.Image):
                sizes = possible_sizes(item, data.max_pixels) if isinstance(item, File) else [item.size[::-1]]
                height, width = max(sizes, key=min)
                stretch = (width / height) / (shape[1] / shape[0])
                return 1 - min(stretch, 1 / stretch)
        return None

    with host_generators_restored():
        shares = world.share_out(measure, generator_for("survey").permutation(len(samples))[:_FILES_FOR_SHAPE].tolist())
    return float(np.median([share for share in shares if share is not None] or [0]))


def clipped_share(
    samples: Samples, architecture: Architecture, data: DataConfig, world: World, value_range: tuple[float, float]
) -> tuple[float, int]:
    """Returns the share of values beyond a range, in other files than `survey_pixels` reads, and their number."""
    indices = generator_for("survey").permutation(len(samples))[_FILES : 4 * _FILES].tolist()

    def measure(index: int) -> float | None:
        found = _measure(samples, architecture, data, index)
        if not isinstance(found, _ImageValues):
            return None
        return float(np.mean((found.values < value_range[0]) | (found.values > value_range[1])))

    with host_generators_restored():
        shares = [share for share in world.share_out(measure, indices) if share is not None]
    return float(np.mean(shares or [0])), len(shares)


def gives_finished_inputs(samples: Samples) -> bool:
    """Returns whether a Dataset gives float tensors, as far as a few of its samples tell."""
    with host_generators_restored():
        for index in generator_for("survey").permutation(len(samples))[:_FIRST_LOOK].tolist():
            reseed_host("survey", index)
            with suppress(DamagedSample):  # such as a caption that cannot be read; the loader names or skips it
                if is_finished(samples[index]["image"]):
                    return True
    return False


def _measure(samples: Samples, architecture: Architecture, data: DataConfig, index: int) -> _ImageValues | str | None:
    """Returns an image's values, or None if it has 8 bits or is a finished tensor, or a message if it is damaged."""
    reseed_host("survey", index)
    try:
        item = as_file(samples[index]["image"])
        values = None if is_finished(item) else _stored_values(item, architecture, data)
    except DamagedSample as damage:
        return str(damage)
    if values is None or values.dtype in (np.uint8, np.bool_):
        return None
    shape = values.shape[:-1]
    count = max(64, _VALUES_PER_FILE // values.shape[-1])
    places = generator_for("survey", index).integers(np.prod(shape), size=count)
    some = values[np.unravel_index(places, shape)].astype(np.float64)
    if some.shape[1] != architecture.in_chans:
        some = some.mean(1, keepdims=True).repeat(architecture.in_chans, 1)
    finite = values[np.isfinite(values)]
    extremes = [float(finite.min()), float(finite.max())] if finite.size else []
    return _ImageValues(str(item) if isinstance(item, File) else f"sample {index}", values.dtype, some, extremes)


def _stored_values(item: Any, architecture: Architecture, data: DataConfig) -> np.ndarray | None:
    if not architecture.num_frames:
        return Decoder(architecture.in_chans, Preprocessing(), data.max_pixels).stored_values(item)
    if isinstance(item, np.ndarray) or (isinstance(item, File) and item.suffix.lower() == ".npy"):
        reader = ClipReader(
            architecture.num_frames, data.frame_stride, architecture.in_chans, data.max_pixels, training=True
        )
        return reader.stored_values(item)
    return None


def _refuse_two_scales(deep: list[_ImageValues], data: DataConfig) -> None:
    """Raises InputError if some images hold fractions and others large counts, with none in between."""
    fractions = [one for one in deep if one.dtype.kind == "f" and one.extremes and 0 < one.extremes[1] <= 2]
    counts = [one for one in deep if one.extremes and one.extremes[1] >= 200]
    between = [one for one in deep if one.extremes and 2 < one.extremes[1] < 200]
    if fractions and counts and not between and data.value_range is None:
        raise InputError(
            f"{fractions[0].name} has values up to {fractions[0].extremes[1]:g} and {counts[0].name} up to "
            f"{counts[0].extremes[1]:g}. Bring the files to one scale, or set data.value_range if they have one."
        )
