"""Scoring a model. Each sample counts exactly once, on every grid."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.parallel import RngKey, fsdp_groups, weights_held
from ..build import TaskModel
from ..data import Batch
from ..loaders import Feed
from ..monitoring import with_progress
from ..tasks import Example, Rows, Task, each_sample

_EXAMPLES = 6


@dataclass(frozen=True)
class Evaluation:
    """Every rank has the scores. Rank 0 has the rest."""

    scores: dict[str, float]
    rows: Rows = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the model's classes, also those that the data lacks


@dataclass
class _Share:
    """What one rank found."""

    own: list[dict[str, Any]] = field(default_factory=list)  # the engine's columns, for each batch
    measured: list[dict[str, Any]] = field(default_factory=list)  # the task's
    examples: dict[int, Example] = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)


@contextmanager
def evaluating(task_model: TaskModel) -> Iterator[None]:
    modes = {module: module.training for module in task_model.model.modules()}
    task_model.model.eval()
    try:
        with torch.no_grad(), weights_held(fsdp_groups(task_model.model)):
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def batches_of(feed: Feed, title: str | None) -> Iterator[Batch]:
    """Yields the feed's batches once. With a `title`, progress is shown."""
    batches = feed.batches.one_epoch()
    if title is None:
        return batches
    unit = "samples" if feed.windows is None else "windows"
    return with_progress(batches, feed.batches.order.size, title, unit, lambda batch: batch.global_size)


def evaluate(
    task_model: TaskModel, feed: Feed, interrupted: Callable[[], bool] = lambda: False, title: str | None = None
) -> Evaluation | None:
    """Scores the feed's samples. Returns None once all ranks are `interrupted`. With a `title`, progress is shown."""
    grid = task_model.grid
    task = task_model.task
    order = feed.batches.order
    share = _Share()
    draws = type(task).pictures is not Task.pictures
    shown = set(np.linspace(0, order.size - 1, _EXAMPLES).astype(int).tolist()) if draws else set()
    with evaluating(task_model):
        for batch in batches_of(feed, title):
            if interrupted():
                return None
            first = feed.first_index(batch)
            with grid.at(RngKey(0, first), seed=0):
                outputs = task.forward(task_model.model, batch)
                losses = each_sample(task, "loss", task.loss(outputs, batch), batch)
                weights = task.weight(batch)
                weights = torch.ones_like(losses) if weights is None else each_sample(task, "weight", weights, batch)
                measured = task.measure(outputs, batch)
            indices = torch.arange(first, first + len(losses), device=grid.device)
            share.own.append({"loss": losses, "weight": weights, "index": indices, "valid": batch.valid.clone()})
            # A target is a view, which would keep all of its batch's targets alive.
            share.measured.append(
                {name: each_sample(task, "measure", rows, batch).clone() for name, rows in measured.items()}
            )
            share.damaged += batch.damaged
            if grid.is_shard_leader:
                share.examples |= _examples(task_model, outputs, batch, first, shown)
    if grid.is_shard_leader:
        share.own, share.measured = [_on_host(share.own)], [_on_host(share.measured)]
    else:
        share.own, share.measured = [], []
    shares = grid.world.collect_on_first(share)
    found: list[Evaluation] = []

    def merge() -> dict[str, float]:
        found.append(replace(_merged(task, feed, shares), names=task_model.names))
        return found[0].scores

    scores = grid.world.on_first_rank(merge)
    return found[0] if found else Evaluation(scores)


def _examples(task_model: TaskModel, outputs: Any, batch: Batch, first: int, shown: set[int]) -> dict[int, Example]:
    rows = [index - first for index in shown if 0 <= index - first < len(batch.inputs) and batch.valid[index - first]]
    predictions = task_model.task.predict(outputs, batch) if rows else []
    return {
        first + row: Example(
            task_model.preprocessing.as_picture(batch.inputs[row].cpu()),
            {name: _array(target[row]) for name, target in batch.targets.items()},
            predictions[row],
        )
        for row in rows
    }


def _on_host(batches: list[dict[str, Tensor]]) -> Rows:
    return {name: _array(torch.cat([batch[name] for batch in batches])) for name in batches[0]}


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy().copy()


def _merged(task: Task, feed: Feed, shares: list[_Share]) -> Evaluation:
    def joined(parts: list[Rows]) -> Rows:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    own = joined([part for share in shares for part in share.own])
    in_order = np.argsort(own["index"])
    kept = in_order[own["valid"][in_order]]
    rows = {name: values[kept] for name, values in joined([p for share in shares for p in share.measured]).items()}
    scores = {name.removeprefix("val_"): float(value) for name, value in task.scores(rows).items()} if len(kept) else {}
    if weight := own["weight"][kept].sum(dtype=np.float64):
        scores["loss"] = float(own["loss"][kept].sum(dtype=np.float64) / weight)
    scores = {name: value for name, value in scores.items() if math.isfinite(value)}
    scores["samples"] = feed.count(own["index"][kept])
    damaged = list(dict.fromkeys(damage for share in shares for damage in share.damaged))
    if damaged:
        scores["skipped"] = feed.samples - scores["samples"]
    examples = {index: example for share in shares for index, example in share.examples.items()}
    return Evaluation(scores, rows, [examples[index] for index in sorted(examples)], damaged)
