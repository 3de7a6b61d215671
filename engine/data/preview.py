"""Looking at the data without a model: reading every sample once, and drawing some as training gives them."""

import math
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from torch.utils.data import Dataset

from ...models import InputError
from ...models.atomic import replacing
from ...models.parallel import generator_for, reseed_host
from ..monitoring import with_progress
from ..printable import printable
from .cores import cores_of_the_job
from .decode.files import DamagedSample
from .decode.mask_files import IGNORED
from .decode.masks import MaskCoding
from .scenes import Scenes
from .splits import Sample, Samples
from .workers import Workers

_SAMPLES_PER_CHUNK = 16
_SHEET_ROWS = 4
_SHEET_COLUMNS = 6
_INCHES_PER_IMAGE = 2
_LETTERS_PER_LINE = 26


@dataclass(frozen=True)
class TransformedSamples:
    """Samples whose fields are checked, and whose image has been through a transform."""

    scenes: Scenes
    windows: Samples | None = None  # to take in place of the whole samples

    def __len__(self) -> int:
        return len(self.scenes if self.windows is None else self.windows)

    def __getitem__(self, index: int) -> Sample:
        return self.scenes.transform(self.scenes.whole(index) if self.windows is None else self.windows[index])


@dataclass(frozen=True)
class _Problems(Dataset[list[str | None]]):
    """An item holds the problem of each of a few samples, or None for one that can be read."""

    samples: Samples

    def __getitem__(self, chunk: int) -> list[str | None]:
        problems: list[str | None] = []
        for index in range(len(self.samples))[chunk * _SAMPLES_PER_CHUNK :][:_SAMPLES_PER_CHUNK]:
            try:
                self.samples[index]
            except InputError as error:
                problems.append(f"sample {index}: {error}")
            else:
                problems.append(None)
        return problems


def unreadable_samples(samples: Samples, title: str) -> list[str]:
    """Reads all samples, on all cores, and returns a line for each one that fails."""
    chunks = range(math.ceil(len(samples) / _SAMPLES_PER_CHUNK))
    workers = Workers(_Problems(samples), min(cores_of_the_job(), len(chunks)))
    problems = with_progress(chain.from_iterable(workers.fetch(chunks)), len(samples), title)
    return [problem for problem in problems if problem]


def write_sheet(samples: TransformedSamples, coding: MaskCoding | None, seed: int, file: Path) -> None:
    """Draws a seeded choice of the samples, with their labels, to a PNG file."""
    from matplotlib.figure import Figure  # slow to import

    if file.suffix.lower() != ".png":
        raise InputError(f"--sheet should be a file that ends in .png, not {file}")
    scenes = samples.scenes
    size = (_SHEET_COLUMNS * _INCHES_PER_IMAGE, _SHEET_ROWS * (_INCHES_PER_IMAGE + 0.4))
    figure = Figure(figsize=size, layout="constrained")
    for number, sample in enumerate(islice(_readable(samples, seed), _SHEET_ROWS * _SHEET_COLUMNS), start=1):
        axes = figure.add_subplot(_SHEET_ROWS, _SHEET_COLUMNS, number)
        axes.set_axis_off()
        axes.imshow(scenes.transform.preprocessing.to_rgb_bytes(sample["image"]), interpolation="nearest")
        for field in scenes.fields:
            if field.is_dense:
                _draw_mask(
                    axes,
                    sample[field.key],
                    coding or field.default_coding(scenes.names),
                    scenes.transform.takes_volumes,
                )
        caption = "; ".join(field.caption(sample[field.key], scenes.names) for field in scenes.fields)
        caption = textwrap.fill(printable(caption), _LETTERS_PER_LINE, max_lines=2, placeholder=" ...")
        axes.set_title(caption, size=9, parse_math=False)
    with replacing(file) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(partial, format="png")


def _draw_mask(axes: Any, mask: Any, coding: Any, is_volume: bool) -> None:
    """Lays classes, or the first number, over an image or a volume's middle frame."""
    values: Any
    style: dict[str, Any]
    if isinstance(mask, dict):
        values = np.ma.masked_array(mask["numbers"][0].numpy(), ~mask["has_data"][0].numpy())
        style = {"cmap": "viridis"}
    else:
        values = np.ma.masked_equal(mask.numpy(), IGNORED)
        style = {"cmap": ListedColormap(coding.shown_colours() / 255), "clim": (-0.5, len(coding.values) - 0.5)}
    axes.imshow(values[len(values) // 2] if is_volume else values, alpha=0.5, interpolation="nearest", **style)


def _readable(samples: Samples, seed: int) -> Iterator[Sample]:
    for index in generator_for(seed, "sheet").permutation(len(samples)).tolist():
        reseed_host(seed, "sheet", index)
        try:
            yield samples[index]
        except DamagedSample as damage:
            warnings.warn(f"skipped: {damage}", stacklevel=1)
