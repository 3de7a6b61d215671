"""What a run learns. One file a task, with its targets, loss, scores and pictures."""

from ...models import InputError
from ..config import TaskConfig
from ..data import LABEL_KINDS
from .classification import Classification
from .mae import MaskedAutoencoding
from .mixing import mixing_for
from .multilabel import Multilabel
from .protocol import Example, Rows, Setup, Task, each_sample
from .regression import Regression
from .score_names import score_text, score_title, value_text
from .segmentation import Segmentation

__all__ = [
    "TASKS",
    "Classification",
    "Example",
    "Rows",
    "Setup",
    "Task",
    "each_sample",
    "mixing_for",
    "score_text",
    "score_title",
    "task_for",
    "value_text",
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
    name = type(config.own).__name__
    if config.own.labels not in LABEL_KINDS:
        raise InputError(f"{name}.labels should be one of {', '.join(LABEL_KINDS)}, not {config.own.labels!r}")
    if type(config.own).loss is Task.loss:
        raise InputError(f"{name} has no method `loss`")
    return config.own
