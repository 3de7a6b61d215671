"""Naming the usual mistakes in a Task of the user's own."""

import json
from typing import Any

from torch import Tensor, nn

from ...models import InputError
from ..data import LABEL_KINDS, Batch
from .task import Task


def check_new(task: Task) -> None:
    name = type(task).__name__
    if task.labels not in LABEL_KINDS:
        raise InputError(f"{name}.labels should be one of {', '.join(LABEL_KINDS)}, not {task.labels!r}")
    if type(task).loss is Task.loss:
        raise InputError(f"{name} has no method `loss`")
    if not isinstance(task.lower_is_better, tuple | list | set | frozenset):
        raise InputError(f"{name}.lower_is_better should list the scores that should fall, as in ('val_error',)")


def check_built(task: Task) -> None:
    name = type(task).__name__
    try:
        json.dumps(task.state())
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}.state should give plain numbers, text, lists and dicts: {error}") from None
    for attribute, value in vars(task).items():
        if isinstance(value, nn.Parameter) and value.requires_grad:
            raise InputError(
                f"{name}.{attribute} would not be trained or saved: keep it in the model that `build` gives"
            )


def each_sample(task: Task, method: str, values: Any, batch: Batch) -> Tensor:
    """A mean over this row's samples would give another result on each grid."""
    is_tensor = isinstance(values, Tensor) and values.ndim > 0 and (method == "measure" or values.ndim == 1)
    if not is_tensor or len(values) != len(batch.inputs):
        found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"{type(task).__name__}.{method} should give a tensor with one entry for each of the "
            f"{len(batch.inputs)} samples, not {found}. Use reduction='none'."
        )
    return values
