"""Patterns of paths, such as gtFine/{split}/*/{id}_labelIds.png."""

import re
from collections.abc import Collection

from ...models.errors import InputError

# Only {id} may span folders. {group} takes as little as it can, so that {group}_* ends at the first underscore.
_PLACEHOLDERS = {"id": ".+", "split": "[^/]+?", "group": "[^/]+?"}
_SPECIAL = re.compile(r"(\{\w*\}|\*)")


def compile_pattern(key: str, pattern: str, required: str, optional: Collection[str] = ()) -> re.Pattern[str]:
    """Returns a pattern as a regular expression with a group for each placeholder. `key` names it in messages."""
    seen = set()
    expression = ""
    for part in _SPECIAL.split(pattern):
        name = part[1:-1]
        if not _SPECIAL.fullmatch(part):
            expression += re.escape(part)
        elif part == "*":
            expression += "[^/]*"
        elif name != required and name not in optional:
            raise InputError(f"{key} has {part}, which stands for nothing there")
        else:
            expression += f"(?P={name})" if name in seen else f"(?P<{name}>{_PLACEHOLDERS[name]})"
            seen.add(name)
    if required not in seen:
        raise InputError(f"{key} is '{pattern}', and should be a pattern with {{{required}}} in it")
    return re.compile(expression, re.DOTALL)


def fixed_folder(pattern: str) -> str:
    """Returns the folders at the start of a pattern that have nothing variable, with the final slash."""
    start = _SPECIAL.split(pattern)[0]
    return start[: start.rfind("/") + 1]
