"""Pictures for TensorBoard, whose cards show them about 215 pixels high: few cells, and large text."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RIGHT, WRONG, PLAIN = "darkgreen", "crimson", "black"
IGNORED_COLOUR = (255, 255, 255)
MOST_SCATTERS = 4
_INCHES = (4.8, 3.0)
_DOTS_AN_INCH = 144  # twice a card's height: TensorBoard drops pixels to shrink, and an odd factor breaks letters
_POINTS = 11
_MOST_CLASSES = 12
_MOST_LINES = 3
_MOST_DOTS = 2000
_LONGEST_NAME = 16
Line = tuple[str, str]  # text and its colour


def captioned(cells: Sequence[tuple[np.ndarray, Sequence[Line]]]) -> np.ndarray:
    """Up to six images, with a few lines below each."""
    axes = _canvas(3, 2)
    lines = min(_MOST_LINES, max(len(caption) for _, caption in cells))
    line_height = 0.115
    for number, (image, caption) in enumerate(cells[:6]):
        row, column = divmod(number, 3)
        bottom = row + 0.96 - lines * line_height
        _place(axes, image, (column + 0.03, column + 0.97, bottom, row + 0.02))
        if len(caption) > lines:
            caption = [*caption[: lines - 1], (f"and {len(caption) - lines + 1} more", PLAIN)]
        for position, (text, colour) in enumerate(caption):
            _write(axes, column + 0.5, bottom + 0.02 + position * line_height, _cut(text, 18), color=colour, va="top")
    return _pixels(axes)


def compared(rows: Mapping[str, Sequence[np.ndarray]]) -> np.ndarray:
    """Up to four samples side by side, in titled rows."""
    margin = 0.25
    axes = _canvas(4 + margin, len(rows))
    for row, (title, images) in enumerate(rows.items()):
        _write(axes, margin / 2, row + 0.5, title, rotation=90, va="center")
        for column, image in enumerate(images[:4]):
            _place(axes, image, (margin + column + 0.02, margin + column + 0.98, row + 0.98, row + 0.02))
    return _pixels(axes)


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, names: list[str]) -> np.ndarray:
    """Each row in percent of its class. Of many classes, shows those involved in the most mistakes."""
    wrong = labels != predicted
    mistakes = np.bincount(np.concatenate([labels[wrong], predicted[wrong]]), minlength=len(names))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    counts = np.stack([np.bincount(predicted[labels == true], minlength=len(names)) for true in shown])
    percent = 100 * counts[:, shown] / np.maximum(counts.sum(1, keepdims=True), 1)
    titles = [_cut(names[index], 12) for index in shown]
    are_short = max(map(len, titles)) <= 2
    axes = _axes(0.12 if are_short else 0.33, 0.09, 0.99, 0.91)
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    numbers = [str(number) for number in range(1, len(shown) + 1)]
    axes.set_xticks(range(len(shown)), titles if are_short else numbers, parse_math=False)
    numbered = [f"{title} {number}" for title, number in zip(titles, numbers, strict=True)]
    axes.set_yticks(range(len(shown)), titles if are_short else numbered, parse_math=False)
    some = f", {len(shown)} of {len(names)}" if len(shown) < len(names) else ""
    axes.set_title(f"% of each true class (rows){some}", size=_POINTS, loc="right")
    for row, column in zip(*percent.round().nonzero(), strict=True):
        colour = "white" if percent[row, column] > 50 else PLAIN
        _write(axes, column, row, f"{percent[row, column]:.0f}", color=colour, va="center", size=_POINTS - 1)
    return _pixels(axes)


def bars(percent: Mapping[str, float], title: str, colours: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
    """Of many classes, shows the weakest."""
    weakest = set(sorted(percent, key=percent.__getitem__)[:_MOST_CLASSES])
    shown = [name for name in percent if name in weakest]
    axes = _axes(0.36, 0.02, 0.99, 0.91)
    fills = [colours[name] / 255 for name in shown] if colours else "steelblue"
    drawn = axes.barh(range(len(shown)), [percent[name] for name in shown], color=fills or None, edgecolor="grey")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.bar_label(drawn, fmt=" %.1f", size=_POINTS)
    axes.set_yticks(range(len(shown)), [_cut(name, _LONGEST_NAME) for name in shown], parse_math=False)
    axes.set(xlim=(0, 125), xticks=[], ylim=(max(1, len(shown)) - 0.5, -0.5))
    some = f", weakest {len(shown)} of {len(percent)}" if len(shown) < len(percent) else ""
    axes.set_title(f"{title} in %{some}", size=_POINTS, loc="right")
    return _pixels(axes)


def scatter(true: np.ndarray, predicted: np.ndarray, name: str) -> np.ndarray:
    axes, every = _axes(0.2, 0.16, 0.97, 0.91), -(-len(true) // _MOST_DOTS)
    axes.plot([true.min(), true.max()], [true.min(), true.max()], color="grey", linewidth=1)
    axes.scatter(true[::every], predicted[::every], s=10, alpha=max(0.2, min(1, 100 / len(true))))
    axes.locator_params(nbins=5)
    axes.set_xlabel("true", size=_POINTS)
    axes.set_ylabel("predicted", size=_POINTS)
    axes.set_title(_cut(name, 36), size=_POINTS, parse_math=False)
    return _pixels(axes)


def short(number: float) -> str:
    return f"{number:.0f}" if 1000 <= abs(number) < 1e6 else f"{number:.3g}"


def _axes(left: float, bottom: float, right: float, top: float) -> "Axes":
    from matplotlib.figure import Figure  # slow to import, and only rank 0 needs it

    axes = Figure(figsize=_INCHES, dpi=_DOTS_AN_INCH).add_axes((left, bottom, right - left, top - bottom))
    axes.tick_params(labelsize=_POINTS, length=2, pad=2)
    return axes


def _canvas(width: float, height: float) -> "Axes":
    """One set of axes for all the cells: making one for each is slow, while every other rank waits."""
    axes = _axes(0, 0, 1, 1)
    axes.set(xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    return axes


def _place(axes: "Axes", image: np.ndarray, box: tuple[float, float, float, float]) -> None:
    """Centres the image in (left, right, bottom, top), keeping its shape."""
    left, right, bottom, top = box
    inches_across, inches_down = _INCHES[0] / axes.get_xlim()[1], _INCHES[1] / axes.get_ylim()[0]
    scale = min((right - left) * inches_across / image.shape[1], (bottom - top) * inches_down / image.shape[0])
    width, height = scale * image.shape[1] / inches_across, scale * image.shape[0] / inches_down
    x, y = (left + right - width) / 2, (top + bottom - height) / 2
    axes.imshow(image, extent=(x, x + width, y + height, y), aspect="auto")


def _write(axes: "Axes", x: float, y: float, text: str, **style: object) -> None:
    axes.text(x, y, text, {"ha": "center", "size": _POINTS, **style}, parse_math=False)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "\u2026"


def _pixels(axes: "Axes") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(axes.get_figure(root=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        canvas.draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3]
    canvas.figure.clear()  # its parts refer to each other, and would stay until the collector comes
    return pixels
