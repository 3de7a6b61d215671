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
from .document import Document
from .provenance import Provenance
from .python_reader import read_python
from .schema import ColumnsConfig, Config, LoraConfig
from .yaml_reader import is_run_config, read_assignment, read_yaml

_SHIPPED = Path(configs.__file__).parent
_SUFFIXES = (".yaml", ".yml", ".py")
_MOST_BASES = 100
_LONGEST_QUOTE = 200


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    assignments: Sequence[str] = (),
    given: Mapping[str, Any] | None = None,
    processes: int | None = None,
) -> Config:
    """`source` is a file, a shipped config's name or the settings themselves.

    `given` has sections or dotted keys, from other options or a program. It ranks above `source` and below `--set`.
    The config is read for so many `processes`, if not for this job's.
    """
    document, path = _merged(source, assignments, given or {}, processes)
    config = checked(document.values, document, path)
    shipped = (".".join(key) for key, origin in document.origins.items() if origin.startswith(str(_SHIPPED)))
    config.note_provenance(Provenance(frozenset(shipped), document.expansions))
    if config.output is None and path is not None:
        # With the model and the data in the folder's name, swapping either starts a run of its own.
        model = re.sub(r"[^\w.-]", "_", config.model.name or Path(config.model.weights or "own").name)
        config = config.model_copy(update={"output": f"runs/{path.stem}-{model}-{config.data.source}"})
    return config


def config_for_opening(source: str | None, assignments: Sequence[str], weights: str) -> Config:
    """What it takes to join the ranks and open `weights`. The rest cannot be checked before their task is known."""
    document, path = _merged(source, assignments, {"model": {"weights": weights}}, None)
    model = document.values["model"]
    if isinstance(model, dict):
        model = {"weights": model["weights"], "prefix": model.get("prefix")}
    return checked({"model": model, "parallel": document.values.get("parallel")}, document, path)


def _merged(
    source: str | os.PathLike[str] | Mapping[str, Any] | None,
    assignments: Sequence[str],
    given: Mapping[str, Any],
    processes: int | None,
) -> tuple[Document, Path | None]:
    path = None
    if source is None or isinstance(source, Mapping):
        document = Inheritance(processes).with_bases(Document(dict(source or {})), Path())
    else:
        path = find_config(os.fspath(source), Path())
        document = Inheritance(processes).read(path)
    for layer in (Document.of_overrides(given), *map(read_assignment, assignments)):
        document = document.overlaid_with(layer)
    return document, path


def checked(values: dict[str, Any], document: Document, path: Path | None, only_keys: bool = False) -> Config:
    """With `only_keys`, raises only for an unknown key, and the config that it returns is of no use."""
    # A section whose lines are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None or _section((key,)) is None}
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = [problem for problem in error.errors() if not only_keys or problem["type"] == "extra_forbidden"]
        if not problems:
            return Config.model_construct()
        raise InputError(_explain(problems[0], document, str(path or "the settings"))) from None


def shipped_configs() -> list[str]:
    return sorted(path.name for path in _SHIPPED.iterdir() if path.suffix in _SUFFIXES and path.stem != "__init__")


def find_config(name: str, folder: Path, but_not: Sequence[Path] = ()) -> Path:
    """Looks in `folder`, then for a bare name among the shipped configs."""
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


class Inheritance:
    """Each file is read once, however many others name it as their base."""

    def __init__(self, processes: int | None) -> None:
        self._processes = processes
        self._read: dict[Path, Document] = {}

    def read(self, path: Path, children: tuple[Path, ...] = ()) -> Document:
        if (place := path.resolve()) not in self._read:
            if len(children) >= _MOST_BASES:
                raise InputError(f"{children[0]} has a chain of more than {_MOST_BASES} bases")
            text, is_python = read_text(path, limit_mb=4), path.suffix.lower() == ".py"
            document = self.read_python(text, path) if is_python else read_yaml(text, str(path))
            if is_run_config(text, str(path)) and (path.parent / "checkpoints").is_dir():
                document.values["output"] = str(path.parent)  # the folder may be a copy, or may have moved
            self._read[place] = self.with_bases(document, path.parent, (*children, place))
        return self._read[place]

    def read_python(self, text: str, path: Path) -> Document:
        return read_python(text, path, self._processes)

    def with_bases(self, document: Document, folder: Path, children: tuple[Path, ...] = ()) -> Document:
        bases = document.values.pop("base", None) or []
        merged = Document()
        for base in bases if isinstance(bases, list) else [bases]:
            try:
                found = find_config(str(base), folder, but_not=children)
            except InputError as error:
                raise InputError(f"{document.origin(('base',)) or 'base'}: {error}") from None
            merged = merged.overlaid_with(self.read(found, children))
        return merged.overlaid_with(document)


def _section(path: tuple[str, ...]) -> type[BaseModel] | None:
    if not path:
        return Config
    kind = Config.model_fields[path[0]].annotation if path[0] in Config.model_fields else None
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _explain(error: Any, document: Document, file: str) -> str:
    path = tuple(str(part) for part in error["loc"][:2])
    where, key = document.origin(path) or file, ".".join(path)
    if error["type"] == "extra_forbidden" and len(error["loc"]) > 2:
        inner = error["loc"][2]
        siblings = (LoraConfig if key == "model.lora" else ColumnsConfig).model_fields
        return f"{where}: unknown key '{key}.{inner}'. {did_you_mean(inner, siblings)}"
    if error["type"] == "extra_forbidden":
        sections = {name: section for name in Config.model_fields if (section := _section((name,)))}
        homes = [f"{name}.{path[-1]}" for name, section in sections.items() if path[-1] in section.model_fields]
        siblings = (_section(path[:-1]) or Config).model_fields
        hint = f"Did you mean '{homes[0]}'?" if homes else did_you_mean(path[-1], siblings)
        return f"{where}: unknown key '{key}'. {hint}"
    if key == "model.lora" and len(error["loc"]) > 2:
        key += f".{error['loc'][2]}"
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
    if error["type"] == "model_type":
        problem = "should be a section of keys"
    if error["type"] == "value_error" and path == ("task",):  # about several of its keys
        return f"{where}: {problem}"
    quoted = text if len(text := repr(error["input"])) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    return f"{where}: {key} {problem}, not {quoted}" if path else f"{where}: {problem}"
