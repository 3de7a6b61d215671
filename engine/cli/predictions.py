"""Writes predictions as text, CSV, JSON, JSON lines or a folder of images."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from ...models import InputError
from ...models.atomic import replacing
from ..inference import Prediction
from ..monitoring import log
from ..printable import printable
from .outputs import TABLE_FORMATS, picture_folder


def write_predictions(predictions: Iterator[Prediction], output: str | None, file_format: str | None) -> None:
    """Writes each prediction as it comes, to `output` or else to standard output."""
    first = next(predictions, None)
    all_predictions = chain([first] if first else [], predictions)
    if first is not None and "picture" in first.record:
        _write_images(all_predictions, picture_folder(output))
    elif output is None:
        _write_table(all_predictions, sys.stdout, file_format or "text")
    else:
        file_format = file_format or TABLE_FORMATS.get(Path(output).suffix.lower(), "text")
        with (
            replacing(Path(output)) as partial,
            partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            _write_table(all_predictions, file, file_format)


def _write_images(predictions: Iterable[Prediction], folder: Path) -> None:
    sources: dict[Path, Path] = {}
    for prediction in predictions:
        path = folder / prediction.name.with_suffix(".png")
        if sources.setdefault(path, prediction.path) != prediction.path:
            raise InputError(f"{sources[path]} and {prediction.path} would both be written to {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            prediction.record["picture"].save(partial, "PNG")
    log.info(f"Wrote {len(sources):,} pictures to {folder}")


def _write_table(predictions: Iterable[Prediction], file: TextIO, file_format: str) -> None:
    if file_format == "json":
        _write_json(predictions, file)
        return
    for number, prediction in enumerate(predictions):
        path = str(prediction.path)
        record = prediction.record
        if file_format == "jsonl":
            print(json.dumps({"path": path, **record}), file=file)
        elif file_format == "csv":
            header, cells = zip(("path", _escape_formula(path)), *_cells(record), strict=True)
            if number == 0:
                _write_row(file, [_escape_formula(name) for name in header])
            _write_row(file, cells)
        else:
            print(printable(f"{path}: {_text(record)}"), file=file)


def _write_json(predictions: Iterable[Prediction], file: TextIO) -> None:
    """Writes one array, with a line for each prediction."""
    count = 0
    for prediction in predictions:
        file.write(",\n" if count else "[\n")
        file.write(json.dumps({"path": str(prediction.path), **prediction.record}))
        count += 1
    file.write("\n]\n" if count else "[]\n")


def _write_row(file: TextIO, cells: Sequence[str]) -> None:
    """Writes a CSV row, with every cell quoted if one has a carriage return.

    The csv module quotes only the line ending that it writes, but a reader ends the row at either kind.
    """
    has_return = any("\r" in cell for cell in cells)
    csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL).writerow(cells)


def _cells(record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each CSV column."""
    if "top" in record:
        for rank, entry in enumerate(record["top"], start=1):
            suffix = f"_{rank}" if rank > 1 else ""
            yield f"label{suffix}", _escape_formula(entry["label"])
            yield f"probability{suffix}", f"{entry['probability']:.6f}"
        return
    for name, value in record.items():
        if isinstance(value, dict):
            yield from ((str(key), _cell(inner)) for key, inner in value.items())
        elif isinstance(value, list) and value and all(isinstance(item, float) for item in value):
            yield from ((f"{name}_{number}", _cell(item)) for number, item in enumerate(value, start=1))
        else:
            yield name, _cell(value)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return _escape_formula(";".join(map(str, value)))
    if isinstance(value, float):
        return f"{value:.9g}"
    return _escape_formula(value) if isinstance(value, str) else str(value)


def _text(record: dict[str, Any]) -> str:
    if "top" in record:
        return "; ".join(f"{entry['label']} {entry['probability']:.1%}" for entry in record["top"])
    if "tags" in record and "probabilities" in record:
        return "; ".join(f"{tag} {record['probabilities'][tag]:.1%}" for tag in record["tags"]) or "no tags"
    return "; ".join(
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in record.get("values", record).items()
    )


def _escape_formula(cell: str) -> str:
    """Puts an apostrophe before a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
