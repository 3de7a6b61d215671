"""What a run learns. One file a task, with its targets, loss, scores and pictures."""

from ...models import InputError
from ..config import TaskConfig
from .checks import check_built, check_new, each_sample
from .classification import Classification
from .features import Features
from .mae import MaskedAutoencoding
from .multilabel import Multilabel
from .neighbours import NearestNeighbours
from .regression import Regression
from .segmentation import Segmentation
from .task import Example, Rows, Setup, Task

__all__ = [
    "TASKS",
    "Classification",
    "Example",
    "Features",
    "NearestNeighbours",
    "Rows",
    "Setup",
    "Task",
    "check_built",
    "each_sample",
    "task_for",
]
TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    "segmentation": Segmentation,
    "mae": MaskedAutoencoding,
}


def task_for(config: TaskConfig) -> Task:
    if config.own is None:
        return TASKS[config.name]()
    if not isinstance(config.own, Task):
        raise InputError(f"task.own is only the name {config.own}. Use the Python config that makes this Task.")
    check_new(config.own)
    return config.own
