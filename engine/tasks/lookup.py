"""From a config to its Task, and from a Task to its name."""

import pkgutil

from ...models import InputError
from ..config import TaskConfig
from ..registry import TASKS
from .checks import check_new
from .task import Task


def task_class(name: str) -> type[Task]:
    """Returns the class of the built-in task with this name."""
    found: type[Task] = pkgutil.resolve_name(TASKS[name])
    return found


def task_for(config: TaskConfig) -> Task:
    """Returns the user's Task if the config has one, and else a new instance of the built-in one that it names."""
    if config.own is None:
        return task_class(config.name)()
    if not isinstance(config.own, Task):
        raise InputError(f"task.own is only the name {config.own}. Use the Python config that makes this Task.")
    check_new(config.own)
    return config.own


def task_name(task: Task) -> str:
    """Returns the name that a run records: a built-in task's name in the registry, or else the name of its class."""
    names = {path: name for name, path in TASKS.items()}
    cls = type(task)
    return names.get(f"{cls.__module__}:{cls.__qualname__}", cls.__name__)
