"""Users' text, made safe for a terminal."""

import re


def printable(line: str) -> str:
    """Names from users' files must not steer the terminal."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", line)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
