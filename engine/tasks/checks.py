"""Checks that name the usual mistakes in a Task of the user's own."""

import json
import re
from typing import Any

from torch import Tensor, nn

from ...models import InputError
from ..data import FIELDS, Batch, Fields
from .task import Task


def check_new(task: Task) -> None:
    """Checks what a Task declares, before anything is built."""
    name = type(task).__name__
    _check_labels(name, task.labels)
    if type(task).loss is Task.loss:
        raise InputError(f"{name} has no method `loss`")
    if not isinstance(task.lower_is_better, tuple | list | set | frozenset):
        raise InputError(f"{name}.lower_is_better should list the scores that should fall, as in ('val_error',)")


def check_built(task: Task) -> None:
    """Checks what a Task holds after `build`."""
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


def has_own_transform(task: Task) -> bool:
    """Returns whether the Task's class overrides `transform`."""
    return type(task).transform is not Task.transform


def named_losses(task: Task, outputs: Any, batch: Batch) -> dict[str, Tensor]:
    """Returns each sample's `loss`, and its `loss_NAME` for each term if the Task names them."""
    losses = task.loss(outputs, batch)
    if not isinstance(losses, dict):
        return {"loss": each_sample(task, "loss", losses, batch)}
    if not losses and not batch.training:
        return {}
    if not losses or not all(isinstance(name, str) and re.fullmatch(r"\w+", name) for name in losses):
        raise InputError(
            f"{type(task).__name__}.loss should name its terms with letters, digits and _, not {list(losses)}"
        )
    if "scale" in losses:
        raise InputError(f"{type(task).__name__}.loss cannot name a term 'scale', since loss_scale is fp16's")
    terms = {f"loss_{name}": each_sample(task, "loss", term, batch) for name, term in losses.items()}
    first, *others = terms.values()
    return {"loss": sum(others, start=first)} | terms


def each_sample(task: Task, method: str, values: Any, batch: Batch) -> Tensor:
    """Returns `values` if they have an entry for each sample. A mean over one row's would differ from grid to grid."""
    is_tensor = isinstance(values, Tensor) and values.ndim > 0 and (method == "measure" or values.ndim == 1)
    if not is_tensor or len(values) != len(batch.inputs):
        found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"{type(task).__name__}.{method} should give a tensor with one entry for each of the "
            f"{len(batch.inputs)} samples, not {found}. Use reduction='none'."
        )
    return values


def _check_labels(name: str, labels: Any) -> None:
    is_several = isinstance(labels, tuple | list) and all(isinstance(label, str) for label in labels)
    if not is_several and labels not in (*FIELDS, "none"):
        raise InputError(
            f"{name}.labels should be one of {', '.join(FIELDS)}, none, or a tuple of fields, not {labels!r}"
        )
    fields = Fields.of(labels)
    keys = ["image", *(field.key for field in fields)]
    if len(set(keys)) < len(keys):
        raise InputError(f"{name}.labels is {labels!r}, which gives a sample one key twice. `image` is always there.")
    named = [field.name for field in fields if field.has_names]
    if len(named) > 1:
        raise InputError(f"{name}.labels has both {named[0]} and {named[1]}, and the data has one list of names")
