"""Settings as they were written, before the schema gives them types."""

from dataclasses import dataclass, field
from typing import Any

KeyPath = tuple[str, ...]


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)  # where each key was written, such as "a.yaml:3"

    def overlaid_with(self, other: "Document") -> "Document":
        return Document(_merged(self.values, other.values), self.origins | other.origins)

    def origin(self, path: KeyPath) -> str | None:
        return next((self.origins[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.origins), None)


def _merged(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        if isinstance(merged.get(key), dict) and (value is None or isinstance(value, dict)):
            value = _merged(merged[key], value or {})
        merged[key] = value
    return merged
