"""YAML with every scalar left as text, so that the schema decides types: `1e-3` can be a number and `no` a name."""

import os
import re
from collections.abc import Collection
from typing import Any

import yaml

from ...models.errors import InputError
from .document import Document, KeyPath

_MAX_VALUES = 200_000  # a few aliases can expand without end
_CHARACTERS_PER_VALUE = 100  # a long text counts for several
RUN_HEADER = "# vit2d run folder"
_RUN_FORMAT = 2


def run_config_text(settings: dict[str, Any], variables: Collection[str]) -> str:
    """Returns a run's config.yaml. Its first line lists the variables, so that any other `${X}` in it stays text."""
    listing = f"; variables: {' '.join(variables)}" if variables else ""
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return f"{RUN_HEADER}, format {_RUN_FORMAT}{listing}\n{text}"


def is_run_config(text: str, name: str) -> bool:
    return text.startswith(RUN_HEADER) and os.path.basename(name) == "config.yaml"


def read_yaml(text: str, name: str) -> Document:
    """Returns the settings in a YAML file's text. `name` stands for the file in messages."""
    if is_run_config(text, name):
        listed = text.partition("\n")[0].partition("; variables:")[2].split()
        reader = _Reader(name, only=set(listed) & set(os.environ))  # one that is unset may not be needed any more
    else:
        reader = _Reader(name)
        # Text copied from a web page has no-break spaces where YAML needs plain ones.
        text = re.sub(r"(?m)^[ \xa0]+|[:,-]\xa0", lambda found: found[0].replace("\xa0", " "), text)
    values = reader.read(text)
    if not isinstance(values, dict):
        raise InputError(f"{name} should hold settings such as `model: {{name: ...}}`")
    return Document(values, reader.origins, reader.expansions)


def read_assignment(assignment: str) -> Document:
    """Returns the setting of one `--set section.key=value`."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not key:
        raise InputError(f"--set {assignment}: expected key=value, such as train.epochs=10")
    # Only brackets, quotes and null are YAML here. A path may hold a colon or a #.
    is_yaml = text.startswith(("[", "{", "'", '"')) or text in ("", "~", "null")
    is_yaml &= not text.startswith(("{id}", "{split}", "{group}"))  # a pattern of files
    value: Any = _Reader(f"--set {key}").read(text) if is_yaml else text
    value = None if value == "None" else value  # as a Python config would say it
    return Document.of_key(key, value, f"--set {key}")


class _TooManyValues(Exception):
    pass


class _CountingLoader(yaml.SafeLoader):
    """Stops parsing at the limit of values."""

    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > _MAX_VALUES:
            raise _TooManyValues
        return super().compose_node(parent, index)


class _Reader:
    """Turns YAML into dicts, lists and text. It expands the environment variables in `only`, or else all."""

    def __init__(self, name: str, only: Collection[str] | None = None) -> None:
        self.origins: dict[KeyPath, str] = {}
        self.expansions: dict[str, dict[str, str]] = {}
        self._name = name
        self._only = only
        self._value_count = 0

    def read(self, text: str) -> Any:
        try:
            node = yaml.compose(text, Loader=_CountingLoader)
            return None if node is None else self._value(node, ())
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            has_tab = "\t" in text.split("\n")[line - 1]
            problem = "YAML does not allow a tab here. Use spaces." if has_tab else f"{error.problem}"
            raise InputError(f"{self._name}:{line}: {problem}") from None
        except yaml.YAMLError as error:
            raise InputError(f"{self._name} is not YAML: {str(error).splitlines()[0]}") from None
        except _TooManyValues:
            raise InputError(f"{self._name} holds more than the limit of {_MAX_VALUES:,} values") from None
        except RecursionError:
            raise InputError(f"{self._name} is nested without end") from None

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._value_count += 1
        if isinstance(node, yaml.ScalarNode):
            self._value_count += len(node.value) // _CHARACTERS_PER_VALUE
        if self._value_count > _MAX_VALUES:
            raise _TooManyValues
        if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
            raise InputError(f"{self._where(node)}: the tag {node.tag} is not allowed in a config")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, path) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if node.tag.endswith(":null"):
            return None
        return re.sub(r"\$\{(\w+)\}", lambda found: self._variable(found[1], node, path), node.value)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{self._where(key_node)}: a key should be a name, and this is a list or a section")
            key = key_node.value
            if key == "<<":
                others = self._value(value_node, path)
                for other in others if isinstance(others, list) else [others]:
                    if not isinstance(other, dict):
                        raise InputError(f"{self._where(key_node)}: << can only merge a mapping")
                    merged = other | merged
                continue
            if key in own:
                first = self.origins[(*path, key)].rpartition(":")[2]
                raise InputError(f"{self._where(key_node)}: '{key}' is repeated from line {first}. Join the two.")
            self.origins[(*path, key)] = self._where(key_node)
            own[key] = self._value(value_node, (*path, key))
        return merged | own

    def _variable(self, name: str, node: yaml.Node, path: KeyPath) -> str:
        """Returns the text that takes the place of ${name}, and records it."""
        if self._only is not None and name not in self._only:
            return f"${{{name}}}"
        if name not in os.environ:
            raise InputError(f"{self._where(node)}: the environment variable {name} is not set")
        self.expansions.setdefault(".".join(path[:2]), {})[name] = os.environ[name]
        return os.environ[name]

    def _where(self, node: yaml.Node) -> str:
        return f"{self._name}:{node.start_mark.line + 1}"
