"""Text for a terminal: names without control characters, and tables."""

import re
from collections.abc import Sequence


def printable(line: str) -> str:
    """Replaces control characters and surrogates with `?`, so that names from users' files cannot steer a terminal."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", line)


def printable_lines(text: str) -> str:
    """Applies `printable` to each line, and keeps the newlines."""
    return "\n".join(map(printable, text.split("\n")))


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a line per row, with the first column aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        lines.append("  ".join(cells))
    return lines
