"""Scores as text."""

from typing import Any

from ..inference import Evaluation
from ..monitoring import score_text, score_title, value_text
from ..printable import printable

_LONGEST_NAME = 40
_COUNTS = ("samples", "skipped")


def scores_as_text(evaluation: Evaluation, classes: list[dict[str, Any]]) -> str:
    """The last line has the chief scores. A classifier's others come before it."""
    scores = {name: value for name, value in evaluation.scores.items() if name not in _COUNTS}
    chief = [name for name in scores if "top5" not in scores or name in ("top1", "top5", "loss")]
    if "top5" in scores and len(evaluation.names) <= 5:  # it is always 100%
        chief.remove("top5")
        del scores["top5"]
    lines = _table(classes) + [f"skipped: {printable(damage)}" for damage in evaluation.damaged]
    if len(chief) < len(scores):
        lines.append("  ".join(score_text(name, value) for name, value in scores.items() if name not in chief))
    overall = "  ".join(score_text(name, scores[name]) for name in chief)
    return "\n".join([*lines, f"{overall}  ({evaluation.scores['samples']:,} samples)"])


def _table(classes: list[dict[str, Any]]) -> list[str]:
    if not classes:
        return []
    columns = [name for name in classes[0] if name != "name"]
    rows = [["class", *map(score_title, columns)]]
    for line in classes:
        rows.append([printable(str(line["name"]))[:_LONGEST_NAME], *(value_text(name, line[name]) for name in columns)])
    first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))])
        for name, *cells in rows
    ]
