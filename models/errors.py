"""The error that is shown to users without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """A setting, file or argument that cannot be used. The message names the cause."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append to a message: the nearest choice, or all of them if none is near."""
    known = sorted(choices)
    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(known)}."


def some_of(names: Sequence[str], limit: int = 5) -> str:
    """Returns the first few names, and a count of the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
