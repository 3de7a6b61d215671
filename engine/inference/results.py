"""What an evaluation finds for each sample, on its way from the ranks' devices to rank 0."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..build import TaskModel
from ..data import Batch, Targets
from ..tasks import DenseTask, Example, Rows, Task, each_sample, named_losses

EXAMPLES = 6


@dataclass(frozen=True)
class Results:
    """What was found for some samples. Each column has a row for each, as a tensor and later as an array."""

    samples: dict[str, Any]  # `index`, `valid` and `weight`
    losses: dict[str, Any]
    measured: dict[str, Any]  # by `Task.measure`

    @classmethod
    def of(cls, task: Task, outputs: Any, batch: Batch) -> "Results":
        losses = named_losses(task, outputs, batch)
        weights = task.weight(batch)
        first = batch.first_index
        samples = {
            "index": torch.arange(first, first + len(batch.inputs), device=batch.inputs.device),
            "valid": batch.valid.clone(),
            "weight": torch.ones_like(batch.valid) if weights is None else each_sample(task, "weight", weights, batch),
        }
        measured = task.measure(outputs, batch)
        # A target is a view, which would keep all of its batch's targets alive.
        return cls(
            samples, losses, {name: each_sample(task, "measure", measured[name], batch).clone() for name in measured}
        )

    @classmethod
    def joined(cls, parts: list["Results"], concatenate: Callable[[list[Any]], np.ndarray]) -> "Results":
        def columns(tables: list[dict[str, Any]]) -> Rows:
            return {name: concatenate([table[name] for table in tables]) for name in tables[0]}

        return cls(
            samples=columns([part.samples for part in parts]),
            losses=columns([part.losses for part in parts]),
            measured=columns([part.measured for part in parts]),
        )

    def summed_by_index(self, invalid: Collection[int]) -> "Results":
        """Returns one row of arrays for each index, which adds up the rows of that image's pieces."""
        order = np.argsort(self.samples["index"], kind="stable")
        indices, starts = np.unique(self.samples["index"][order], return_index=True)

        def summed(table: dict[str, Any]) -> Rows:
            wide = {name: rows.astype(np.promote_types(rows.dtype, np.int64)) for name, rows in table.items()}
            return {name: np.add.reduceat(rows[order], starts) for name, rows in wide.items()}

        samples = summed(self.samples) | {"index": indices, "valid": ~np.isin(indices, list(invalid))}
        return replace(self, samples=samples, losses=summed(self.losses), measured=summed(self.measured))


def shown_indices(task: Task, count: int) -> list[int]:
    """Returns which of so many samples become examples."""
    if type(task).pictures is Task.pictures or not count:
        return []
    return np.unique(np.linspace(0, count - 1, EXAMPLES).astype(int)).tolist()


def example_of(task_model: TaskModel, inputs: Tensor, targets: Targets, prediction: dict[str, Any]) -> Example:
    """Returns one sample as an example."""
    task = task_model.task
    as_bytes = task_model.preprocessing.to_rgb_bytes
    arrays = {name: _as_array(target) for name, target in targets.items()}
    if isinstance(task, DenseTask) and task.takes_volumes:
        return task.example([as_bytes(frame) for frame in inputs.cpu().unbind(1)], arrays, prediction)
    return Example(as_bytes(inputs.cpu()), arrays, prediction)


def on_host(tensors: list[Tensor]) -> np.ndarray:
    return _as_array(torch.cat(tensors))


def _as_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.cpu().numpy().copy()
