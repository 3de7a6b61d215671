"""Running a model on inputs, a batch at a time."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..build import TaskModel
from ..data import Batch
from ..loaders import build_eval_loader
from ..micro_batches import forward, running
from .evaluation import batches_of, evaluating
from .inputs import Inputs

Record = dict[str, Any]


@dataclass(frozen=True)
class Prediction:
    """The record of one file."""

    path: Path
    name: Path  # below the folder in which it was found
    record: Record  # a `picture` is a PIL image


def records_for(
    task_model: TaskModel, inputs: Inputs, on_all_ranks: bool, title: str | None = None
) -> Iterator[tuple[int, Record]]:
    """Yields each input's index and record, in order. Damaged ones that may be skipped are left out.

    Every rank iterates. Unless `on_all_ranks`, only rank 0 gets anything. With a `title`, progress is shown.
    """
    grid = task_model.grid
    loader = build_eval_loader(task_model, inputs, labelled=False, whole_batches=False)
    collect = grid.world.collect if on_all_ranks else grid.world.collect_on_first
    with evaluating(task_model):
        for batch in batches_of(loader, title):
            records = predicted(task_model, batch)
            for damage in batch.damaged:
                warnings.warn(f"skipped: {damage}", stacklevel=1)
            numbered = zip(enumerate(records, start=batch.first_index), batch.valid.tolist(), strict=True)
            own = [entry for entry, is_valid in numbered if is_valid and grid.is_shard_leader]
            for index, record in chain.from_iterable(collect(own)):
                if isinstance(record.get("picture"), np.ndarray):
                    record["picture"] = Image.fromarray(record["picture"])
                yield index, record


def predicted(task_model: TaskModel, batch: Batch) -> list[Record]:
    """Returns the task's record for each sample of a batch."""
    with running(task_model, batch):
        return task_model.task.predict(forward(task_model, batch), batch)
