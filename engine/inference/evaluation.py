"""Scoring a model. Each sample counts exactly once, on every grid."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.parallel import fsdp_groups, weights_held
from ..build import TaskModel
from ..data import Batch
from ..loaders import EvalLoader
from ..micro_batches import map_outputs
from ..monitoring import with_progress
from ..tasks import Example, Rows, Task, each_sample, named_losses

_EXAMPLES = 6


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Every rank has the scores, and rank 0 has the rest."""

    scores: dict[str, float]
    rows: Rows = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the model's classes, also those that the data lacks


@dataclass(frozen=True)
class _Results:
    """What was found for some samples. Each column has a row for each, as a tensor and later as an array."""

    samples: dict[str, Any]  # `index`, `valid` and `weight`
    losses: dict[str, Any]
    measured: dict[str, Any]  # by `Task.measure`
    examples: dict[int, Example]


@contextmanager
def evaluating(task_model: TaskModel) -> Iterator[None]:
    """Puts the model in eval mode, turns gradients off, and keeps the weights all-gathered between batches."""
    modes = {module: module.training for module in task_model.model.modules()}
    task_model.model.eval()
    try:
        with torch.no_grad(), weights_held(fsdp_groups(task_model.model)):
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def batches_of(loader: EvalLoader, title: str | None) -> Iterator[Batch]:
    """Yields the loader's batches once. With a `title`, progress is shown."""
    batches = loader.batches.one_epoch()
    if title is None:
        return batches
    unit = "samples" if loader.windows is None else "windows"
    return with_progress(batches, loader.batches.order.size, title, unit, lambda batch: batch.global_size)


def evaluate(
    task_model: TaskModel, loader: EvalLoader, interrupted: Callable[[], bool] = lambda: False, title: str | None = None
) -> Evaluation | None:
    """Scores the loader's samples. Returns None once all ranks are `interrupted`. With a `title`, progress is shown."""
    grid = task_model.grid
    shown: set[int] = set()
    if type(task_model.task).pictures is not Task.pictures:
        shown = set(np.linspace(0, loader.batches.order.size - 1, _EXAMPLES).astype(int).tolist())
    results = []
    damaged = []
    with evaluating(task_model):
        if loader.references is not None:
            for batch in batches_of(loader.references, title and "Embedding the training samples"):
                if interrupted():
                    return None
                task_model.task.remember(task_model.model, batch)
                for damage in batch.damaged:
                    warnings.warn(f"skipped: {damage}", stacklevel=1)
        for batch in batches_of(loader, title):
            if interrupted():
                return None
            results += map_outputs(task_model, batch, partial(_results, task_model, shown))
            damaged += batch.damaged

    # Ranks with the same samples have the same results, so one of them reports.
    own_results = _joined(results, _on_host) if grid.is_shard_leader else None
    reports = grid.world.collect_on_first((own_results, damaged))
    evaluations: list[Evaluation] = []

    def score_on_first_rank() -> dict[str, float]:
        all_results = _joined([found for found, _ in reports if found is not None], np.concatenate)
        all_damaged = list(dict.fromkeys(damage for _, found in reports for damage in found))
        evaluations.append(_scored(task_model.task, loader, all_results, all_damaged))
        return evaluations[0].scores

    scores = grid.world.on_first_rank(score_on_first_rank)
    return replace(evaluations[0], names=task_model.names) if evaluations else Evaluation(scores)


def _results(task_model: TaskModel, shown: set[int], outputs: Any, batch: Batch) -> _Results:
    task = task_model.task
    losses = named_losses(task, outputs, batch)
    weights = task.weight(batch)
    samples = {
        "index": torch.arange(batch.first_index, batch.first_index + len(batch.inputs), device=batch.inputs.device),
        "valid": batch.valid.clone(),
        "weight": torch.ones_like(batch.valid) if weights is None else each_sample(task, "weight", weights, batch),
    }
    # A target is a view, which would keep all of its batch's targets alive.
    measured = {
        name: each_sample(task, "measure", rows, batch).clone() for name, rows in task.measure(outputs, batch).items()
    }
    examples = _examples(task_model, outputs, batch, shown) if task_model.grid.is_shard_leader else {}
    return _Results(samples, losses, measured, examples)


def _examples(task_model: TaskModel, outputs: Any, batch: Batch, shown: set[int]) -> dict[int, Example]:
    """Returns those of the batch's samples whose indices are to be `shown`."""
    rows = [index - batch.first_index for index in shown]
    rows = [row for row in rows if 0 <= row < len(batch.inputs) and batch.valid[row]]
    predictions = task_model.task.predict(outputs, batch) if rows else []
    return {
        batch.first_index + row: Example(
            task_model.preprocessing.to_rgb_bytes(batch.inputs[row].cpu()),
            {name: _as_array(target[row]) for name, target in batch.targets.items()},
            predictions[row],
        )
        for row in rows
    }


def _joined(parts: list[_Results], concatenate: Callable[[list[Any]], np.ndarray]) -> _Results:
    def columns(tables: list[dict[str, Any]]) -> Rows:
        return {name: concatenate([table[name] for table in tables]) for name in tables[0]}

    return _Results(
        samples=columns([part.samples for part in parts]),
        losses=columns([part.losses for part in parts]),
        measured=columns([part.measured for part in parts]),
        examples={index: example for part in parts for index, example in part.examples.items()},
    )


def _on_host(tensors: list[Tensor]) -> np.ndarray:
    return _as_array(torch.cat(tensors))


def _as_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.cpu().numpy().copy()


def _scored(task: Task, loader: EvalLoader, results: _Results, damaged: list[str]) -> Evaluation:
    """Returns the scores of the valid samples, taken in the data's order."""
    in_order = np.argsort(results.samples["index"])
    kept = in_order[results.samples["valid"][in_order]]
    rows = {name: values[kept] for name, values in results.measured.items()}
    scores = {}
    if len(kept):
        scores = {name.removeprefix("val_"): float(value) for name, value in task.scores(rows).items()}
    total_weight = results.samples["weight"][kept].sum(dtype=np.float64)
    if total_weight:
        for name, losses in results.losses.items():
            scores[name] = float(losses[kept].sum(dtype=np.float64) / total_weight)
    scores = {name: value for name, value in scores.items() if math.isfinite(value)}
    scores["samples"] = loader.count(results.samples["index"][kept])
    if damaged:
        scores["skipped"] = loader.samples - scores["samples"]
    return Evaluation(scores, rows, [results.examples[index] for index in sorted(results.examples)], damaged)
