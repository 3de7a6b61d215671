"""A picture of training samples as the model gets them, but for mixup and CutMix."""

import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...models import InputError
from ...models.atomic import replacing
from ...models.errors import some_of
from ...models.parallel import generator_for, reseed_host
from ..data import IGNORED, DamagedSample
from ..printable import printable
from .preview import Preview

_ROWS, _COLUMNS, _INCHES = 4, 6, 2
_LETTERS_A_LINE = 26


def write_sheet(preview: Preview, file: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    if file.suffix.lower() != ".png":
        raise InputError(f"--sheet should be a file that ends in .png, not {file}")
    figure = Figure(figsize=(_COLUMNS * _INCHES, _ROWS * (_INCHES + 0.4)), layout="constrained")
    for number, (picture, label) in enumerate(islice(_samples(preview), _ROWS * _COLUMNS), start=1):
        axes = figure.add_subplot(_ROWS, _COLUMNS, number)
        axes.set_axis_off()
        axes.imshow(picture, interpolation="nearest")
        if preview.data.kind == "mask":
            classes = np.ma.masked_equal(label.numpy(), IGNORED) % 20
            axes.imshow(classes, cmap="tab20", vmin=0, vmax=19, alpha=0.5, interpolation="nearest")
        caption = textwrap.fill(printable(_caption(preview, label)), _LETTERS_A_LINE, max_lines=2, placeholder=" ...")
        axes.set_title(caption, size=9, parse_math=False)
    with replacing(file) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(partial, format="png")


def _samples(preview: Preview) -> Iterator[tuple[np.ndarray, Any]]:
    config, samples = preview.data.builder.config, preview.data.splits.train
    reading = replace(preview.reading, augment=config.augment.model_copy(update={"mixup": 0, "cutmix": 0}))
    read, finishing = (
        reading.for_training(samples, preview.data.kind),
        reading.finishing(torch.device("cpu"), config.seed),
    )
    for index in generator_for(config.seed, "sheet").permutation(len(samples)).tolist():
        reseed_host(config.seed, "sheet", index)
        try:
            inputs, label = read(index)
        except DamagedSample as damage:
            warnings.warn(f"skipped: {damage}", stacklevel=1)
            continue
        erased = {name: drawn[None] for name, drawn in finishing.draw_for_sample().items()}
        inputs, _ = finishing.finish(inputs[None], erased, torch.tensor([True]), finishing.draw_for_step(index))
        yield reading.preprocessing.as_picture(inputs[0]), label


def _caption(preview: Preview, label: Any) -> str:
    names, kind = preview.data.splits.classes, preview.data.kind
    if kind == "class":
        return names[label]
    if kind == "tags":
        return ", ".join(name for name, flag in zip(names, label, strict=True) if flag) or "(no tag)"
    if kind == "numbers":
        return ", ".join(f"{name} {number:.4g}" for name, number in zip(names, label.tolist(), strict=True))
    if kind == "mask":
        return some_of([names[index] for index in label.unique().tolist() if index != IGNORED])
    return "" if label is None else str(label)
