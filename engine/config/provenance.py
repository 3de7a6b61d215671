"""Where a config's values came from, as far as a run needs to know."""

import re
from dataclasses import dataclass, field
from typing import Any

# Free text, in which an environment variable may hold a user's name or a token.
_PRIVATE_KEYS = (
    "data.root",
    "data.train",
    "data.val",
    "data.test",
    "model.weights",
    "model.base",
    "model.arguments",
    "notice",
)


@dataclass(frozen=True)
class Provenance:
    """The keys that a shipped config set, and the environment variables that were expanded.

    It takes no part in comparisons: two configs with the same values are equal, wherever these came from.
    """

    shipped: frozenset[str] = field(default=frozenset(), compare=False)  # keys that a shipped config set
    expansions: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)  # of ${NAME}, by key

    @property
    def variables(self) -> dict[str, str]:
        """The values that a run's files and messages give as ${NAME}, by name."""
        private = [self.expansions.get(key, {}) for key in _PRIVATE_KEYS]
        return {name: value for expanded in private for name, value in expanded.items() if value}

    def unexpanded(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns `settings` with ${NAME} back in the place of each private value."""
        settings = {name: dict(value) if isinstance(value, dict) else value for name, value in settings.items()}
        for key in self.expansions.keys() & _PRIVATE_KEYS:
            section, _, name = key.rpartition(".")
            holder = settings[section] if section else settings
            if name in holder:
                holder[name] = with_names(holder[name], self.expansions[key])
        return settings


def with_names(value: Any, variables: dict[str, str]) -> Any:
    """Returns `value` with ${NAME} wherever its text has that variable's value."""
    if isinstance(value, list):
        return [with_names(item, variables) for item in value]
    if isinstance(value, dict):
        return {key: with_names(item, variables) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    names = {text: f"${{{name}}}" for name, text in variables.items() if text}
    if not names:
        return value
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(longest_first, lambda found: names[found[0]], value)
