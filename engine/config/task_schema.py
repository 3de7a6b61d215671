"""The `task` section: the keys that all tasks share, and those that each declares as `Keys` in its own file.

A task's file imports torch. The names of its keys are therefore read from its source, and it is imported only to check
their values.
"""

import ast
import pkgutil
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo, create_model, field_validator, model_validator

from .. import registry
from .values import Section, Text, one_of

WITHOUT_TORCH = "without torch"  # a validation context, in which the values of a task's own keys go unchecked


class TaskObject:
    """The base of `vit2d.engine.Task`, by which a config knows one without importing torch."""


def is_task(value: Any) -> bool:
    """Returns whether `value` is a Task. Its class counts too, so that forgetting to call it gets a message."""
    return isinstance(value, TaskObject) or (isinstance(value, type) and issubclass(value, TaskObject))


def as_section(task: Any) -> Any:
    """Returns a config's `task` as a dict of keys. It may be written as just a name, or just a Task."""
    if isinstance(task, str):
        return {"name": task}
    return {"own": task} if is_task(task) else task


def is_unset(value: Any) -> bool:
    """Returns whether this value leaves one of a task's own keys unset. Stored configs hold both forms."""
    return value is None or (isinstance(value, list | tuple) and not value)


def _module_name(task: str) -> str:
    return registry.TASKS[task].partition(":")[0]


def _declared_keys(task: str) -> list[str]:
    """Returns the names in the body of the class `Keys` in a task's file, without importing the file."""
    below_engine = _module_name(task).removeprefix("vit2d.engine.").split(".")
    path = Path(registry.__file__).parent.joinpath(*below_engine).with_suffix(".py")
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name == "Keys":
            return [ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)]
    return []


def _tasks_by_key() -> dict[str, list[str]]:
    tasks_by_key: dict[str, list[str]] = {}
    for task in registry.TASKS:
        for key in _declared_keys(task):
            tasks_by_key.setdefault(key, []).append(task)
    return tasks_by_key


_TASKS_BY_KEY = _tasks_by_key()
TaskName: Any = one_of(registry.TASKS)


class _SharedKeys(Section):
    name: TaskName = "classification"
    own: Any = None  # a Task; in a run's config.yaml, its class's name
    best: Text | None = None
    balanced_sampling: bool = False


_declared_fields: dict[str, Any] = dict.fromkeys(_TASKS_BY_KEY, (Any, None))
_AllKeys: Any = create_model("_AllKeys", __base__=_SharedKeys, **_declared_fields)


class TaskConfig(_AllKeys):
    """The shared keys, and every task's own. Those are None unless they are set: `Setup.task_keys` fills them in."""

    @property
    def given_keys(self) -> dict[str, Any]:
        """The task's own keys that are set, with their values."""
        return {key: getattr(self, key) for key in _TASKS_BY_KEY if not is_unset(getattr(self, key))}

    @field_validator("own")
    @classmethod
    def _require_instance(cls, own: Any) -> Any:
        if own is not None and not isinstance(own, TaskObject | str):
            raise ValueError("should be an instance of vit2d.engine.Task, as in `task = Mine()`")
        return own

    @field_validator("best")
    @classmethod
    def _as_logged(cls, best: str | None) -> str | None:
        return best and "val_" + best.removeprefix("val_").removeprefix("val/")

    @model_validator(mode="after")
    def _check_declared_keys(self, info: ValidationInfo) -> "TaskConfig":
        """Refuses another task's keys, and gives this task's keys the types that its `Keys` declares."""
        given = self.given_keys
        task = self.name if self.own is None else "a Task of your own"
        for key in given:
            if task not in _TASKS_BY_KEY[key]:
                raise ValueError(f"task.{key} is for {' or '.join(_TASKS_BY_KEY[key])}, and this is {task}")
        values = dict.fromkeys(_TASKS_BY_KEY)
        if given and info.context != WITHOUT_TORCH:
            keys_class = pkgutil.resolve_name(f"{_module_name(task)}:Keys")
            keys = keys_class.model_validate(given, context=self)  # its validators may read the shared keys
            values |= {key: getattr(keys, key) for key in given}
        self.__dict__.update(values)  # the section is frozen
        return self
