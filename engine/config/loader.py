"""From a config's name and `--set` options to checked settings."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ... import configs
from ...models.errors import InputError, did_you_mean
from ..text_files import read_text
from .document import Document, KeyPath
from .provenance import Provenance
from .python_reader import read_python
from .schema import ColumnsConfig, Config, LoraConfig
from .task_schema import WITHOUT_TORCH
from .yaml_reader import is_run_config, read_assignment, read_yaml

_SHIPPED = Path(configs.__file__).parent
_SUFFIXES = (".yaml", ".yml", ".py")
_MAX_BASES = 100
_MAX_QUOTE_LENGTH = 200
_SECTIONS = {
    name: type(field.default) for name, field in Config.model_fields.items() if isinstance(field.default, BaseModel)
}


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    assignments: Sequence[str] = (),
    given: Mapping[str, Any] | None = None,
    processes: int | None = None,
) -> Config:
    """Reads and validates a config. `source` is a file, a shipped config's name or the settings themselves.

    `given` has sections or dotted keys, from other options or a program. It overrides `source`, and the `assignments`
    of `--set` override it. `processes` stands in for this job's number, on which a ColossalAI config depends.
    """
    document, path = _read_layers(source, assignments, given or {}, processes)
    config = validate(document, path)
    shipped = (".".join(key) for key, origin in document.origins.items() if origin.startswith(str(_SHIPPED)))
    config.set_provenance(Provenance(frozenset(shipped), document.expansions))
    if config.output is None and path is not None:
        # With the model and the data in the folder's name, swapping either starts a run of its own.
        model = re.sub(r"[^\w.-]", "_", config.model.name or Path(config.model.weights or "own").name)
        config = config.model_copy(update={"output": f"runs/{path.stem}-{model}-{config.data.source}"})
    return config


def config_for_opening(source: str | None, assignments: Sequence[str], weights: str) -> Config:
    """Returns only the settings that join the ranks and open `weights`.

    The others cannot be validated before the weights' task is known.
    """
    document, path = _read_layers(source, assignments, {"model": {"weights": weights}}, None)
    model = document.values["model"]
    if isinstance(model, dict):
        model = {"weights": model["weights"], "prefix": model.get("prefix")}
    values = {"model": model, "parallel": document.values.get("parallel")}
    return validate(Document(values, document.origins), path)


def _read_layers(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    assignments: Sequence[str],
    given: Mapping[str, Any],
    processes: int | None,
) -> tuple[Document, Path | None]:
    """Returns `source` with its bases below it and the overrides on top, and its file if it has one."""
    path = None
    if source is None or isinstance(source, Mapping):
        document = ConfigReader(processes).with_bases(Document(dict(source or {})), Path())
    else:
        path = find_config(os.fspath(source), Path())
        document = ConfigReader(processes).read(path)
    for layer in (Document.of_overrides(given), *map(read_assignment, assignments)):
        document = document.overlaid_with(layer)
    return document, path


def validate(document: Document, path: Path | None, only_keys: bool = False, without_torch: bool = False) -> Config:
    """Returns the document as a Config, or raises InputError for its first mistake.

    With `only_keys`, only an unknown key is a mistake. `without_torch` passes over the values of a task's own keys.
    With either, the Config that is returned is of no use.
    """
    # A section whose lines are all commented out reads as null.
    values = {key: value for key, value in document.values.items() if value is not None or key not in _SECTIONS}
    try:
        return Config.model_validate(values, context=WITHOUT_TORCH if without_torch else None)
    except ValidationError as error:
        problems = [problem for problem in error.errors() if not only_keys or problem["type"] == "extra_forbidden"]
        if not problems:
            return Config.model_construct()
        raise InputError(_message(problems[0], document, str(path or "the settings"))) from None


def shipped_configs() -> list[str]:
    return sorted(path.name for path in _SHIPPED.iterdir() if path.suffix in _SUFFIXES and path.stem != "__init__")


def find_config(name: str, folder: Path, but_not: Sequence[Path] = ()) -> Path:
    """Returns the path of the config with this name, in `folder` or else, for a bare name, among the shipped ones.

    It passes over the files in `but_not`, so that a config can have a shipped one of the same name as its base.
    """
    given = Path(name).expanduser()
    places = [folder, _SHIPPED] if given.name == name else [folder]
    found = [place / f"{given}{suffix}" for place in places for suffix in ("", *_SUFFIXES)]
    found = [path for path in found if path.is_file()]
    if not found:
        raise InputError(f"there is no config named '{name}'. {did_you_mean(given.name, shipped_configs())}")
    for path in found:
        if path.resolve() not in but_not:
            return path
    raise InputError(f"{found[0]} inherits from itself")


class ConfigReader:
    """Reads configs with their bases. Each file is read once, however many others name it as their base."""

    def __init__(self, processes: int | None) -> None:
        self._processes = processes
        self._documents: dict[Path, Document] = {}

    def read(self, path: Path, children: tuple[Path, ...] = ()) -> Document:
        """Returns the file's settings on top of its bases. `children` are the files that have led to it."""
        resolved = path.resolve()
        if resolved in self._documents:
            return self._documents[resolved]
        if len(children) >= _MAX_BASES:
            raise InputError(f"{children[0]} has a chain of more than {_MAX_BASES} bases")
        text = read_text(path, limit_mb=4)
        document = self.read_python(text, path) if path.suffix.lower() == ".py" else read_yaml(text, str(path))
        if is_run_config(text, str(path)) and (path.parent / "checkpoints").is_dir():
            document.values["output"] = str(path.parent)  # the folder may be a copy, or may have moved
        self._documents[resolved] = self.with_bases(document, path.parent, (*children, resolved))
        return self._documents[resolved]

    def read_python(self, text: str, path: Path) -> Document:
        return read_python(text, path, self._processes)

    def with_bases(self, document: Document, folder: Path, children: tuple[Path, ...] = ()) -> Document:
        """Returns `document` on top of the configs that its key `base` names, which are looked for from `folder`."""
        bases = document.values.pop("base", None) or []
        merged = Document()
        for base in bases if isinstance(bases, list) else [bases]:
            try:
                found = find_config(str(base), folder, but_not=children)
            except InputError as error:
                raise InputError(f"{document.origin(('base',)) or 'base'}: {error}") from None
            merged = merged.overlaid_with(self.read(found, children))
        return merged.overlaid_with(document)


def _message(error: Any, document: Document, file: str) -> str:
    """Returns one line for one of pydantic's errors, which starts with where the key was written."""
    location = tuple(str(part) for part in error["loc"])
    where = document.origin(location[:2]) or file
    if error["type"] == "extra_forbidden":
        return f"{where}: unknown key '{'.'.join(location)}'. {_hint_for_unknown_key(location)}"

    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
    if error["type"] == "model_type":
        problem = "should be a section of keys"
    is_about_several_keys = not location or (error["type"] == "value_error" and location == ("task",))
    if is_about_several_keys:
        return f"{where}: {problem}"
    key = ".".join(location[:3] if location[:2] == ("model", "lora") else location[:2])
    value = repr(error["input"])
    if len(value) > _MAX_QUOTE_LENGTH:
        value = f"{value[:_MAX_QUOTE_LENGTH]}..."
    return f"{where}: {key} {problem}, not {value}"


def _hint_for_unknown_key(location: KeyPath) -> str:
    """Returns the section that has a key of this name, or else the nearest name in the key's own section."""
    name = location[-1]
    if len(location) > 2:
        inner_section = LoraConfig if location[:2] == ("model", "lora") else ColumnsConfig
        return did_you_mean(name, inner_section.model_fields)
    for section_name, section in _SECTIONS.items():
        if name in section.model_fields:
            return f"Did you mean '{section_name}.{name}'?"
    own_section = _SECTIONS[location[0]] if len(location) == 2 else Config
    return did_you_mean(name, own_section.model_fields)
