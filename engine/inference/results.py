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
            "valid": batch.valid,
            "weight": torch.ones_like(batch.valid) if weights is None else each_sample(task, "weight", weights, batch),
        }
        measured = {
            name: each_sample(task, "measure", rows, batch) for name, rows in task.measure(outputs, batch).items()
        }
        return cls(samples, losses, measured)

    @classmethod
    def joined(cls, parts: list["Results"]) -> "Results":
        """Returns the rows of arrays of all parts."""

        def columns(tables: list[dict[str, Any]]) -> Rows:
            return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

        return cls(
            samples=columns([part.samples for part in parts]),
            losses=columns([part.losses for part in parts]),
            measured=columns([part.measured for part in parts]),
        )

    def columns(self) -> list[Any]:
        return [table[name] for table in (self.samples, self.losses, self.measured) for name in sorted(table)]

    def mapped(self, change: Callable[[Any], Any]) -> "Results":
        tables = (self.samples, self.losses, self.measured)
        return Results(*({name: change(column) for name, column in table.items()} for table in tables))

    def summed_by_index(self, invalid: Collection[int]) -> "Results":
        """Returns one row of arrays for each index, which adds up what several ranks found in that image."""
        order = np.argsort(self.samples["index"], kind="stable")
        indices, starts = np.unique(self.samples["index"][order], return_index=True)
        summed = self.mapped(lambda rows: np.add.reduceat(rows[order], starts))
        return replace(summed, samples=summed.samples | {"index": indices, "valid": ~np.isin(indices, list(invalid))})


class ResultTable:
    """The results of one batch after another, in tensors that double their length when they are full.

    On a CPU, small tensors that outlived each batch would fragment the heap by megabytes a batch.
    """

    def __init__(self) -> None:
        self._rows: Results | None = None
        self._length = 0

    def append(self, results: Results) -> None:
        count = len(results.samples["index"])
        if self._rows is None or not self._length:
            self._rows = results.mapped(torch.clone)  # a target is a view, which would keep all of its batch's alive
        else:
            while len(self._rows.samples["index"]) < self._length + count:
                self._rows = self._rows.mapped(lambda rows: torch.cat([rows, rows]))
            for rows, new in zip(self._rows.columns(), results.columns(), strict=True):
                rows[self._length : self._length + count] = new
        self._length += count

    def on_host(self) -> Results | None:
        return None if self._rows is None else self._rows.mapped(lambda rows: as_array(rows[: self._length]))


def shown_indices(task: Task, count: int) -> list[int]:
    """Returns which of so many samples become examples."""
    if type(task).pictures is Task.pictures or not count:
        return []
    return np.unique(np.linspace(0, count - 1, EXAMPLES).astype(int)).tolist()


def example_of(task_model: TaskModel, inputs: Tensor, targets: Targets, prediction: dict[str, Any]) -> Example:
    """Returns one sample as an example."""
    task = task_model.task
    as_bytes = task_model.preprocessing.to_rgb_bytes
    arrays = {name: as_array(target) for name, target in targets.items()}
    if isinstance(task, DenseTask) and task.takes_volumes:
        return task.example([as_bytes(frame) for frame in inputs.cpu().unbind(1)], arrays, prediction)
    return Example(as_bytes(inputs.cpu()), arrays, prediction)


def as_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.cpu().numpy().copy()
