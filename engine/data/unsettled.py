"""The refusal for data that allows several readings, with the config lines that settle it."""

import json
from typing import Any

from ...models.errors import InputError
from ..config import DataConfig

Choice = dict[str, Any]  # keys of the `data` section, nested as in a config
_MOST_SHOWN = 16


class Unsettled(InputError):
    """Raised where readings of the data differ, and neither the config nor the files decide among them."""

    def __init__(self, problem: str, choices: list[Choice]) -> None:
        super().__init__(problem, choices)
        self.problem = problem
        self.choices = choices

    def __str__(self) -> str:
        which = "this" if len(self.choices) == 1 else "one of these"
        blocks = ["\n".join(_config_lines(choice)) for choice in self.choices[:_MOST_SHOWN]]
        rest = len(self.choices) - len(blocks)
        ending = f"\n# or one of {rest} more" if rest else ""
        keys = " and ".join(_dotted_keys(self.choices[0]))
        advice = f"To set {keys}, put {which} under `data` in the config:"
        return f"{self.problem} {advice}\n" + "\n# or\n".join(blocks) + ending

    def keeping_columns(self, data: DataConfig) -> "Unsettled":
        """Returns the refusal with lines that repeat what data.columns already has, since they replace it."""
        given = {"columns": data.columns.model_dump(exclude_defaults=True)}
        choices = [merged(given, choice) if "columns" in choice else choice for choice in self.choices]
        return Unsettled(self.problem, choices)


def merged(first: Choice, second: Choice) -> Choice:
    """Returns the keys of both. Those of `second` win."""
    both = first | second
    if "columns" in first and "columns" in second:
        both["columns"] = first["columns"] | second["columns"]
    return both


def with_choice(data: DataConfig, choice: Choice) -> DataConfig:
    """Returns `data` with the choice's values for the keys that it leaves at their defaults."""
    given = data.model_dump(include=set(choice), exclude_defaults=True)
    checked = DataConfig.model_validate(merged(choice, given))
    return data.model_copy(update={key: getattr(checked, key) for key in choice})


def _dotted_keys(choice: Choice) -> list[str]:
    columns = [f"data.columns.{key}" for key in choice.get("columns", {})]
    return columns + [f"data.{key}" for key in choice if key != "columns"]


def _config_lines(choice: Choice) -> list[str]:
    return [f"  {key}: {_as_yaml(value)}" for key, value in choice.items()]


def _as_yaml(value: Any) -> str:
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    entries = [f"{key if key.isalpha() else _as_yaml(key)}: {_as_yaml(inner)}" for key, inner in value.items()]
    return "{" + ", ".join(entries) + "}"
