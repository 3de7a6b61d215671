"""Python configs: a file is run, and its lower-case variables are the settings."""

import ast
import builtins
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from ...models.errors import InputError
from . import colossalai
from .document import Document, KeyPath
from .task_schema import is_task


def read_python(text: str, path: Path, processes: int | None = None) -> Document:
    """Runs a Python config, and returns its settings. A ColossalAI config is translated for so many `processes`."""
    module = ModuleType(f"vit2d_config_{path.stem}")
    vars(module).update(__file__=str(path), __builtins__=vars(builtins) | {"__import__": colossalai.import_or_stand_in})
    # Classes that the file defines must be found by their module, and it may import the files beside it.
    sys.modules[module.__name__] = module
    if str(path.resolve().parent) not in sys.path:
        sys.path.append(str(path.resolve().parent))
    try:
        tree = ast.parse(text, str(path))
        exec(compile(tree, str(path), "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}") from None
    except Exception as error:
        raise InputError(_failure_message(error, path)) from None

    origins = key_lines(tree, path)
    variables = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    if colossalai.is_colossalai_config(variables):
        from ...models.parallel import process_count  # it imports torch

        return colossalai.translate(variables, path, processes or process_count())
    return Document({name: value for name, value in variables.items() if _is_setting(name, value)}, origins)


def _failure_message(error: Exception, path: Path) -> str:
    """Returns one line for an exception that a config raised, with the config's last line in the traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    line = [frame.lineno for frame in frames if frame.filename == str(path)][-1]
    if isinstance(error, KeyError) and frames[-1].filename in (os.__file__, "<frozen os>"):
        return f"{path}:{line}: the environment variable {error} is not set"
    return f"{path}:{line}: {type(error).__name__}: {error}"


def key_lines(tree: ast.Module, path: Path) -> dict[KeyPath, str]:
    """Returns where each key of the file's top-level assignments is written."""
    origins: dict[KeyPath, str] = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            _record_lines(statement.value, (statement.targets[0].id,), path, origins)
    return origins


def _is_setting(name: str, value: Any) -> bool:
    """Returns whether a variable is a setting. Upper-case constants, modules, classes and other objects are not."""
    if name == "task" and is_task(value):
        return True
    return not name.isupper() and isinstance(value, dict | list | str | int | float | os.PathLike | None)


def _record_lines(node: ast.expr, key: KeyPath, path: Path, origins: dict[KeyPath, str]) -> None:
    """Adds the line of `key` to `origins`, and those of the keys within its value."""
    origins[key] = f"{path}:{node.lineno}"
    entries: list[tuple[str, ast.expr]] = []
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        entries = [(str(name.value), value) for name, value in pairs if isinstance(name, ast.Constant)]
    elif isinstance(node, ast.Call):
        entries = [(keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg]
    seen = set()
    for name, value in entries:
        if name in seen:
            raise InputError(f"{path}:{value.lineno}: '{name}' is repeated. Join the two.")
        seen.add(name)
        _record_lines(value, (*key, name), path, origins)
