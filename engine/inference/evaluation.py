"""Scoring a model. Each sample counts exactly once, on every grid."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ...models import InputError
from ...models.parallel import fsdp_groups, weights_held
from ..build import TaskModel
from ..data import Batch
from ..loaders import EvalLoader
from ..monitoring import with_progress
from ..tasks import Example, Rows, Task
from .results import Results
from .scorers import PieceScorer, Report, SampleScorer


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Every rank has the scores, and rank 0 has the rest."""

    scores: dict[str, float]
    rows: Rows = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the model's classes, also those that the data lacks
    indices: list[int] = field(default_factory=list)  # of the sample behind each row
    cases: list[dict[str, Any]] = field(default_factory=list)  # `Task.by_sample`, with each sample's `name`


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
    world = task_model.grid.world
    scorer = (SampleScorer if loader.blocks is None else PieceScorer)(task_model, loader)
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
            scorer.add(batch)

    reports = world.collect_on_first(scorer.report())
    evaluations: list[Evaluation] = []

    def score_on_first_rank() -> dict[str, float]:
        evaluations.append(_scored(task_model.task, loader, reports))
        return evaluations[0].scores

    scores = world.on_first_rank(score_on_first_rank)
    return replace(evaluations[0], names=task_model.names) if evaluations else Evaluation(scores)


def _scored(task: Task, loader: EvalLoader, reports: list[Report]) -> Evaluation:
    """Returns the scores of the valid samples, taken in the data's order."""
    for report in reports:
        if report.failure is not None:
            raise InputError(report.failure)
    damaged = list(dict.fromkeys(damage for report in reports for damage in report.damaged))
    parts = [report.results for report in reports if report.results is not None]
    if not parts:
        return Evaluation({"samples": 0, "skipped": loader.samples}, damaged=damaged)
    results = Results.joined(parts)
    if loader.blocks is not None:
        results = results.summed_by_index({image for report in reports for image in report.invalid_images})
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
    indices = results.samples["index"][kept]
    scores["samples"] = loader.count(indices)
    if damaged:
        scores["skipped"] = loader.samples - scores["samples"]
    examples = {index: example for report in reports for index, example in report.examples.items()}
    return Evaluation(scores, rows, [examples[index] for index in sorted(examples)], damaged, indices=indices.tolist())
