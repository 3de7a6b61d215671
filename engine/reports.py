"""Scores and predictions as text, CSV and JSON."""

import csv
import json
import re
from collections.abc import Iterable
from typing import Any, TextIO

from .evaluation import Scores
from .inference import Prediction


def scores_as_json(scores: Scores, names: list[str]) -> dict[str, Any]:
    classes = [
        {"name": name, "top1": 100 * int(right) / int(count), "samples": int(count)}
        for name, right, count in zip(names, *scores.by_class(len(names)), strict=True)
        if count
    ]
    return {**scores.summary(prefix=""), "classes": classes}


def scores_as_text(scores: Scores, names: list[str]) -> str:
    report = scores_as_json(scores, names)
    width = min(40, max([5, *(len(entry["name"]) for entry in report["classes"])]))
    lines = [f"{'class':<{width}}    top-1  samples"]
    lines += [
        f"{_printable(e['name'])[:width]:<{width}}  {e['top1']:6.2f}%  {e['samples']:7,}" for e in report["classes"]
    ]
    lines += [f"skipped: {_printable(damage)}" for damage in scores.damaged]
    overall = f"top-1 {report['top1']:.2f}%  top-5 {report['top5']:.2f}%  loss {report['loss']:.4f}"
    return "\n".join([*lines, f"{overall}  ({report['samples']:,} samples)"])


def write_predictions(predictions: Iterable[Prediction], file: TextIO, form: str) -> None:
    table = csv.writer(file, lineterminator="\n")
    for number, prediction in enumerate(predictions):
        path, ranked = str(prediction.path), list(zip(prediction.labels, prediction.probabilities, strict=True))
        if form == "jsonl":
            top = [{"label": label, "probability": probability} for label, probability in ranked]
            print(json.dumps({"path": path, **top[0], "top": top}), file=file)
        elif form == "csv":
            if not number:
                suffixes = ["", *(f"_{rank}" for rank in range(2, len(ranked) + 1))]
                table.writerow(["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))])
            table.writerow([_inert(path), *(cell for label, p in ranked for cell in (_inert(label), f"{p:.6f}"))])
        else:
            print(_printable(f"{path}: " + "; ".join(f"{label} {p:.1%}" for label, p in ranked)), file=file)


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _printable(text: str) -> str:
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
