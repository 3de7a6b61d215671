"""Running a model on inputs, a batch at a time."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...models import InputError
from ...models.parallel import RngKey
from ..build import TaskModel
from ..data import Windows
from ..loaders import Feed, Feeder
from .evaluation import batches_of, evaluating
from .inputs import Inputs

Record = dict[str, Any]


@dataclass(frozen=True)
class Prediction:
    path: Path
    name: Path  # below the folder in which it was found
    record: Record  # a `picture` is a PIL image


def records_for(
    task_model: TaskModel, inputs: Inputs, on_all_ranks: bool, title: str | None = None
) -> Iterator[tuple[int, Record]]:
    """Yields each input's index and record, in order. Damaged ones that may be skipped are left out.

    Every rank iterates. Unless `on_all_ranks`, only rank 0 gets anything. With a `title`, progress is shown.
    """
    feed = Feeder(task_model).for_evaluation(inputs, labelled=False)
    records = _records(task_model, feed, on_all_ranks, title)
    for index, record in records if feed.windows is None else _stitched(records, feed.windows, task_model):
        if isinstance(record.get("picture"), np.ndarray):
            record["picture"] = Image.fromarray(record["picture"])
        yield index, record


def _records(task_model: TaskModel, feed: Feed, on_all_ranks: bool, title: str | None) -> Iterator[tuple[int, Record]]:
    """Yields each record with its index among the feed's samples."""
    grid = task_model.grid
    task = task_model.task
    collect = grid.world.collect if on_all_ranks else grid.world.collect_on_first
    with evaluating(task_model):
        for batch in batches_of(feed, title):
            first = feed.first_index(batch)
            with grid.at(RngKey(0, first), seed=0):
                records = task.predict(task.forward(task_model.model, batch), batch)
            for damage in batch.damaged:
                warnings.warn(f"skipped: {damage}", stacklevel=1)
            numbered = zip(enumerate(records, start=first), batch.valid.tolist(), strict=True)
            own = [entry for entry, is_valid in numbered if is_valid and grid.is_shard_leader]
            for share in collect(own):
                yield from share


def _stitched(
    records: Iterable[tuple[int, Record]], windows: Windows, task_model: TaskModel
) -> Iterator[tuple[int, Record]]:
    """Joins the windows' masks of classes. Each input gets a `mask`, and a `picture` coded like the training masks."""
    assert task_model.masks is not None
    canvas = np.zeros(0)
    painting = None
    for index, record in records:
        if "mask" not in record:
            raise InputError(
                f"{type(task_model.task).__name__}.predict should give a `mask` of classes for each sample"
            )
        window = windows.window(index)
        if painting != window.picture:
            canvas = np.zeros(window.picture_size, dtype=np.int16)
            painting = window.picture
        if task_model.resizes_masks:
            small = Image.fromarray(record["mask"].astype(np.int32))
            canvas[:] = np.asarray(small.resize(window.picture_size[::-1], Image.Resampling.NEAREST))
        else:
            canvas[window.own] = record["mask"][window.own_within]
        if window.is_last:
            yield window.picture, {"mask": canvas, "picture": task_model.masks.encode(canvas)}
