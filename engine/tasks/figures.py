"""Figures for TensorBoard, whose cards show them about 215 pixels high: few cells, and large text."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RIGHT = "darkgreen"
WRONG = "crimson"
PLAIN = "black"
_WIDTH_INCHES = 4.8
_HEIGHT_INCHES = 3.0
_DPI = 144  # twice a card's height: TensorBoard drops pixels to shrink, and an odd factor breaks letters
_FONT_SIZE = 11
_MAX_CLASSES = 12
_MAX_LINES = 3
_MAX_DOTS = 2000
_MAX_NAME_LENGTH = 16
Line = tuple[str, str]  # text and its colour


def captioned(cells: Sequence[tuple[np.ndarray, Sequence[Line]]]) -> np.ndarray:
    """Draws up to six images, with a few lines below each."""
    axes = _canvas(3, 2)
    lines = min(_MAX_LINES, max(len(caption) for _, caption in cells))
    line_height = 0.115
    for number, (image, caption) in enumerate(cells[:6]):
        row, column = divmod(number, 3)
        bottom = row + 0.96 - lines * line_height
        _draw_image(axes, image, (column + 0.03, column + 0.97, bottom, row + 0.02))
        if len(caption) > lines:
            caption = [*caption[: lines - 1], (f"and {len(caption) - lines + 1} more", PLAIN)]
        for position, (text, colour) in enumerate(caption):
            _draw_text(
                axes, column + 0.5, bottom + 0.02 + position * line_height, _truncated(text, 18), color=colour, va="top"
            )
    return _render(axes)


def compared(rows: Mapping[str, Sequence[np.ndarray]]) -> np.ndarray:
    """Draws up to four samples side by side, in titled rows."""
    margin = 0.25
    axes = _canvas(4 + margin, len(rows))
    for row, (title, images) in enumerate(rows.items()):
        _draw_text(axes, margin / 2, row + 0.5, title, rotation=90, va="center")
        for column, image in enumerate(images[:4]):
            _draw_image(axes, image, (margin + column + 0.02, margin + column + 0.98, row + 0.98, row + 0.02))
    return _render(axes)


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, names: list[str]) -> np.ndarray:
    """Draws each row in percent of its true class. With many classes, it shows those in the most mistakes."""
    wrong = labels != predicted
    mistakes = np.bincount(np.concatenate([labels[wrong], predicted[wrong]]), minlength=len(names))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MAX_CLASSES])
    counts = np.stack([np.bincount(predicted[labels == true], minlength=len(names)) for true in shown])
    percent = 100 * counts[:, shown] / np.maximum(counts.sum(1, keepdims=True), 1)
    titles = [_truncated(names[index], 12) for index in shown]
    are_short = max(map(len, titles)) <= 2
    axes = _axes(0.12 if are_short else 0.33, 0.09, 0.99, 0.91)
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    numbers = [str(number) for number in range(1, len(shown) + 1)]
    axes.set_xticks(range(len(shown)), titles if are_short else numbers, parse_math=False)
    numbered = [f"{title} {number}" for title, number in zip(titles, numbers, strict=True)]
    axes.set_yticks(range(len(shown)), titles if are_short else numbered, parse_math=False)
    subset = f", {len(shown)} of {len(names)}" if len(shown) < len(names) else ""
    axes.set_title(f"% of each true class (rows){subset}", size=_FONT_SIZE, loc="right")
    for row, column in zip(*percent.round().nonzero(), strict=True):
        colour = "white" if percent[row, column] > 50 else PLAIN
        _draw_text(axes, column, row, f"{percent[row, column]:.0f}", color=colour, va="center", size=_FONT_SIZE - 1)
    return _render(axes)


def bars(percent: Mapping[str, float], title: str, colours: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
    """Draws a bar for each class's score. With many classes, it shows the weakest."""
    weakest = set(sorted(percent, key=percent.__getitem__)[:_MAX_CLASSES])
    shown = [name for name in percent if name in weakest]
    axes = _axes(0.36, 0.02, 0.99, 0.91)
    fills = [colours[name] / 255 for name in shown] if colours else "steelblue"
    drawn = axes.barh(range(len(shown)), [percent[name] for name in shown], color=fills or None, edgecolor="grey")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.bar_label(drawn, fmt=" %.1f", size=_FONT_SIZE)
    axes.set_yticks(range(len(shown)), [_truncated(name, _MAX_NAME_LENGTH) for name in shown], parse_math=False)
    axes.set(xlim=(0, 125), xticks=[], ylim=(max(1, len(shown)) - 0.5, -0.5))
    subset = f", weakest {len(shown)} of {len(percent)}" if len(shown) < len(percent) else ""
    axes.set_title(f"{title} in %{subset}", size=_FONT_SIZE, loc="right")
    return _render(axes)


def scatter(true: np.ndarray, predicted: np.ndarray, name: str) -> np.ndarray:
    """Draws the predicted numbers against the true ones, for an evenly spaced subset if there are many."""
    axes = _axes(0.2, 0.16, 0.97, 0.91)
    stride = math.ceil(len(true) / _MAX_DOTS)
    axes.plot([true.min(), true.max()], [true.min(), true.max()], color="grey", linewidth=1)
    axes.scatter(true[::stride], predicted[::stride], s=10, alpha=max(0.2, min(1, 100 / len(true))))
    axes.locator_params(nbins=5)
    axes.set_xlabel("true", size=_FONT_SIZE)
    axes.set_ylabel("predicted", size=_FONT_SIZE)
    axes.set_title(_truncated(name, 36), size=_FONT_SIZE, parse_math=False)
    return _render(axes)


def _axes(left: float, bottom: float, right: float, top: float) -> "Axes":
    """Returns the axes of a new figure. Their edges are fractions of its size."""
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it

    axes = Figure(figsize=(_WIDTH_INCHES, _HEIGHT_INCHES), dpi=_DPI).add_axes(
        (left, bottom, right - left, top - bottom)
    )
    axes.tick_params(labelsize=_FONT_SIZE, length=2, pad=2)
    return axes


def _canvas(width: float, height: float) -> "Axes":
    """Returns one set of axes for a grid of cells. Making one per cell is slow, while every other rank waits."""
    axes = _axes(0, 0, 1, 1)
    axes.set(xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    return axes


def _draw_image(axes: "Axes", image: np.ndarray, box: tuple[float, float, float, float]) -> None:
    """Centres the image in (left, right, bottom, top), keeping its shape."""
    left, right, bottom, top = box
    x_inches = _WIDTH_INCHES / axes.get_xlim()[1]  # per unit of the axes
    y_inches = _HEIGHT_INCHES / axes.get_ylim()[0]
    inches_per_pixel = min((right - left) * x_inches / image.shape[1], (bottom - top) * y_inches / image.shape[0])
    width = inches_per_pixel * image.shape[1] / x_inches
    height = inches_per_pixel * image.shape[0] / y_inches
    x = (left + right - width) / 2
    y = (top + bottom - height) / 2
    axes.imshow(image, extent=(x, x + width, y + height, y), aspect="auto")


def _draw_text(axes: "Axes", x: float, y: float, text: str, **style: object) -> None:
    axes.text(x, y, text, {"ha": "center", "size": _FONT_SIZE, **style}, parse_math=False)


def _truncated(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "\u2026"


def _render(axes: "Axes") -> np.ndarray:
    """Returns the figure as bytes [height, width, 3], and clears it."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(axes.get_figure(root=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        canvas.draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3]
    canvas.figure.clear()  # its parts refer to each other, and would stay until the collector comes
    return pixels
