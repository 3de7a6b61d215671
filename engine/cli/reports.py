"""Formats the scores that `vit2d eval` prints."""

from typing import Any

from ..inference import Evaluation
from ..monitoring import score_text, score_title, value_text
from ..printable import printable, table_lines

_MAX_NAME_LENGTH = 40
_COUNTS = ("samples", "skipped")
_MAIN_CLASSIFIER_SCORES = ("top1", "top5", "loss")


def scores_as_text(evaluation: Evaluation, classes: list[dict[str, Any]]) -> str:
    """Returns a table of the classes, then the overall scores. A classifier's main scores have the last line alone."""
    scores = {name: value for name, value in evaluation.scores.items() if name not in _COUNTS}
    is_classifier = "top5" in scores
    if is_classifier and len(evaluation.names) <= 5:  # top-5 is always 100%
        del scores["top5"]
    main = [name for name in scores if not is_classifier or name in _MAIN_CLASSIFIER_SCORES]
    others = [name for name in scores if name not in main]

    lines = _class_table(classes)
    lines += [f"skipped: {printable(damage)}" for damage in evaluation.damaged]
    if others:
        lines.append("  ".join(score_text(name, scores[name]) for name in others))
    overall = "  ".join(score_text(name, scores[name]) for name in main)
    lines.append(f"{overall}  ({evaluation.scores['samples']:,} samples)")
    return "\n".join(lines)


def _class_table(classes: list[dict[str, Any]]) -> list[str]:
    if not classes:
        return []
    columns = [name for name in classes[0] if name != "name"]
    rows = [["class", *map(score_title, columns)]]
    for scores in classes:
        name = printable(str(scores["name"]))[:_MAX_NAME_LENGTH]
        rows.append([name, *(value_text(column, scores[column]) for column in columns)])
    return table_lines(rows)
