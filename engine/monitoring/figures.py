"""The pictures in TensorBoard."""

import warnings

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ...models.parallel import host_generators_restored
from ...models.weights import Description
from ..data.batches import Batches
from ..evaluation import Scores

_SIDE = 4
_CELL_HEIGHT = 1.125  # in cell widths: an image and two lines of text
_MOST_CLASSES = 25


def predictions(scores: Scores, batches: Batches, description: Description) -> np.ndarray:
    """Samples spread over the validation set, the same ones each time. Wrong answers are red."""
    names, preprocessing = description.class_names, description.preprocessing
    assert names is not None and preprocessing is not None
    figure = Figure(figsize=(6.4, 7.2), dpi=90)
    # One set of axes for all the cells: making one for each takes a second, while every other rank waits.
    axes = figure.add_axes((0.01, 0.01, 0.98, 0.98), xlim=(0, _SIDE), ylim=(_SIDE * _CELL_HEIGHT, 0))
    axes.set_axis_off()
    count = min(_SIDE**2, len(scores.labels))
    for cell, row in enumerate(np.linspace(0, len(scores.labels) - 1, count).astype(int)):
        with host_generators_restored():
            pixels = batches.transform(batches.samples[int(scores.indices[row])][0])
        pixels = pixels[:, pixels.shape[1] // 2] if pixels.ndim == 4 else pixels  # a clip's middle frame
        pixels = pixels.permute(1, 2, 0) * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
        pixels = (pixels if pixels.shape[2] == 3 else pixels[..., 0]).clamp(0, 1)
        width, height = (0.85 * side / max(pixels.shape[:2]) for side in (pixels.shape[1], pixels.shape[0]))
        centre, bottom = cell % _SIDE + 0.5, (cell // _SIDE + 1) * _CELL_HEIGHT
        extent = (centre - width / 2, centre + width / 2, bottom, bottom - height)
        axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1, extent=extent)
        predicted, true = (names[labels[row]][:18] for labels in (scores.predictions, scores.labels))
        right = scores.predictions[row] == scores.labels[row]
        title, colour = (predicted, "darkgreen") if right else (f"{predicted}\n(is {true})", "crimson")
        axes.text(centre, bottom - height - 0.02, title, color=colour, ha="center", va="bottom", parse_math=False)
    return _pixels(figure)


def confusion_matrix(scores: Scores, names: list[str]) -> np.ndarray:
    """Of many classes, shows those involved in the most mistakes."""
    wrong = scores.labels != scores.predictions
    mistakes = np.bincount(np.concatenate([scores.labels[wrong], scores.predictions[wrong]]), minlength=len(names))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    counts = np.stack(
        [np.bincount(scores.predictions[scores.labels == true], minlength=len(names))[shown] for true in shown]
    )
    shares = counts / np.maximum(scores.by_class(len(names))[1][shown], 1)[:, None]

    figure = Figure(figsize=(7.2, 7.2), dpi=90)
    labels = [names[index][:18] for index in shown]
    margin = 0.07 + 0.011 * max(map(len, labels))
    figure.subplots_adjust(margin, margin, 0.98, 0.95)
    axes = figure.add_subplot()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(shown)), labels, rotation=90 if margin > 0.1 else 0, parse_math=False)
    axes.set_yticks(range(len(shown)), labels, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(f"the {len(shown)} most confused of {len(names)} classes" if len(shown) < len(names) else "samples")
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(
            column,
            row,
            str(counts[row, column]),
            ha="center",
            va="center",
            color=colour,
            size=9 if len(shown) < 15 else 6,
        )
    return _pixels(figure)


def _pixels(figure: Figure) -> np.ndarray:
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
