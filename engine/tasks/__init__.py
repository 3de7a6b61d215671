"""What a run learns. Each task is one file, with its config keys, recipe, transform, loss, scores and pictures."""

from .. import registry
from .checks import check_built, each_sample, has_own_transform, named_losses
from .classification import Classification
from .dense import DenseTask
from .distill import Distill
from .features import Attention, Features
from .lookup import task_class, task_for, task_name
from .neighbours import NearestNeighbours
from .optional_classes import knn_samples, open_with_any_classes
from .recipe import Hyperparameters, TaskRecipe, cosine_schedule
from .task import Example, Pretrained, Rows, Setup, Task, targets_for

__all__ = [
    "TASKS",
    "Attention",
    "Classification",
    "DenseTask",
    "Distill",
    "Example",
    "Features",
    "Hyperparameters",
    "NearestNeighbours",
    "Pretrained",
    "Rows",
    "Setup",
    "Task",
    "TaskRecipe",
    "check_built",
    "cosine_schedule",
    "each_sample",
    "has_own_transform",
    "knn_samples",
    "named_losses",
    "open_with_any_classes",
    "targets_for",
    "task_class",
    "task_for",
    "task_name",
]
TASKS = {name: task_class(name) for name in registry.TASKS}
