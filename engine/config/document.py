"""Settings as they were written, before the schema gives them types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .task_schema import as_section

KeyPath = tuple[str, ...]


@dataclass
class Document:
    """Nested dicts of settings, with the place where each key was written."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)  # where each key was written, such as "a.yaml:3"
    expansions: dict[str, dict[str, str]] = field(default_factory=dict)  # of ${NAME}, by dotted key

    def __post_init__(self) -> None:
        if "task" in self.values:  # as a section, so that a later layer can change one of its keys
            self.values = self.values | {"task": as_section(self.values["task"])}

    @classmethod
    def of_overrides(cls, overrides: Mapping[str, Any]) -> "Document":
        """Returns the document for sections, or dotted keys such as `optimizer.lr`, that a program gives."""
        document = cls()
        for key, value in overrides.items():
            document = document.overlaid_with(cls.of_key(str(key), value, f"overrides[{key!r}]"))
        return document

    @classmethod
    def of_key(cls, key: str, value: Any, origin: str) -> "Document":
        """Returns the document that sets one dotted key."""
        path = tuple(key.split("."))
        for part in reversed(path):
            value = {part: value}
        return cls(value, {path[:length]: origin for length in range(1, len(path) + 1)})

    def overlaid_with(self, other: "Document") -> "Document":
        """Returns both documents merged, section by section. The values of `other` win."""
        return Document(
            _merged(self.values, other.values), self.origins | other.origins, self.expansions | other.expansions
        )

    def origin(self, path: KeyPath) -> str | None:
        """Returns where this key was written, or else the nearest section around it."""
        for length in range(len(path), 0, -1):
            if path[:length] in self.origins:
                return self.origins[path[:length]]
        return None


def _merged(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        if isinstance(merged.get(key), dict) and (value is None or isinstance(value, dict)):
            value = _merged(merged[key], value or {})
        merged[key] = value
    return merged
