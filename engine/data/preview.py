"""Looking at the data without a model: reading every sample once, and drawing some as training gives them."""

import math
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from torch.utils.data import Dataset

from ...models import InputError
from ...models.atomic import replacing
from ...models.parallel import generator_for, reseed_host
from ..monitoring import with_progress
from ..printable import printable
from .cores import cores_of_the_job
from .decode.files import DamagedSample
from .decode.masks import IGNORED
from .fields import Fields
from .splits import Sample, Samples
from .transforms import ImageTransform
from .workers import Workers

_SAMPLES_PER_CHUNK = 16
_SHEET_ROWS = 4
_SHEET_COLUMNS = 6
_INCHES_PER_IMAGE = 2
_LETTERS_PER_LINE = 26


@dataclass(frozen=True)
class TransformedSamples:
    """Samples whose fields are checked, and whose image has been through a transform."""

    samples: Samples
    fields: Fields
    names: list[str]
    transform: ImageTransform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.transform(self.fields.checked(self.samples[index], self.names, index))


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


def write_sheet(samples: TransformedSamples, seed: int, file: Path) -> None:
    """Draws a seeded choice of the samples, with their labels, to a PNG file."""
    from matplotlib.figure import Figure  # slow to import

    if file.suffix.lower() != ".png":
        raise InputError(f"--sheet should be a file that ends in .png, not {file}")
    size = (_SHEET_COLUMNS * _INCHES_PER_IMAGE, _SHEET_ROWS * (_INCHES_PER_IMAGE + 0.4))
    figure = Figure(figsize=size, layout="constrained")
    for number, sample in enumerate(islice(_readable(samples, seed), _SHEET_ROWS * _SHEET_COLUMNS), start=1):
        axes = figure.add_subplot(_SHEET_ROWS, _SHEET_COLUMNS, number)
        axes.set_axis_off()
        axes.imshow(samples.transform.preprocessing.to_rgb_bytes(sample["image"]), interpolation="nearest")
        for field in samples.fields:
            if field.is_dense:
                colours = np.ma.masked_equal(sample[field.key].numpy(), IGNORED) % 20
                axes.imshow(colours, cmap="tab20", vmin=0, vmax=19, alpha=0.5, interpolation="nearest")
        caption = "; ".join(field.caption(sample[field.key], samples.names) for field in samples.fields)
        caption = textwrap.fill(printable(caption), _LETTERS_PER_LINE, max_lines=2, placeholder=" ...")
        axes.set_title(caption, size=9, parse_math=False)
    with replacing(file) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(partial, format="png")


def _readable(samples: Samples, seed: int) -> Iterator[Sample]:
    for index in generator_for(seed, "sheet").permutation(len(samples)).tolist():
        reseed_host(seed, "sheet", index)
        try:
            yield samples[index]
        except DamagedSample as damage:
            warnings.warn(f"skipped: {damage}", stacklevel=1)
