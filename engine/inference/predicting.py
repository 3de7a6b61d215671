"""Running a model on inputs, a batch at a time."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...models import InputError
from ..build import TaskModel
from ..data import Windows
from ..loaders import EvalLoader, build_eval_loader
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
    loader = build_eval_loader(task_model, inputs, labelled=False, whole_batches=False)
    records = _records(task_model, loader, on_all_ranks, title)
    if loader.windows is not None:
        records = _stitched(records, loader.windows, task_model)
    for index, record in records:
        if isinstance(record.get("picture"), np.ndarray):
            record["picture"] = Image.fromarray(record["picture"])
        yield index, record


def _records(
    task_model: TaskModel, loader: EvalLoader, on_all_ranks: bool, title: str | None
) -> Iterator[tuple[int, Record]]:
    """Yields each record with its index among the loader's samples."""
    grid = task_model.grid
    task = task_model.task
    collect = grid.world.collect if on_all_ranks else grid.world.collect_on_first
    with evaluating(task_model):
        for batch in batches_of(loader, title):
            with running(task_model, batch):
                records = task.predict(forward(task_model, batch), batch)
            for damage in batch.damaged:
                warnings.warn(f"skipped: {damage}", stacklevel=1)
            numbered = zip(enumerate(records, start=batch.first_index), batch.valid.tolist(), strict=True)
            own = [entry for entry, is_valid in numbered if is_valid and grid.is_shard_leader]
            for share in collect(own):
                yield from share


def _stitched(
    records: Iterable[tuple[int, Record]], windows: Windows, task_model: TaskModel
) -> Iterator[tuple[int, Record]]:
    """Joins the windows' masks of classes. Each input gets a `mask`, and a `picture` coded like the training masks."""
    assert task_model.masks is not None
    canvas = np.zeros(0, dtype=np.int16)
    current_image = None
    for index, record in records:
        if "mask" not in record:
            raise InputError(
                f"{type(task_model.task).__name__}.predict should give a `mask` of classes for each sample"
            )
        window = windows.window(index)
        if current_image != window.image:
            canvas = np.zeros(window.image_size, dtype=np.int16)
            current_image = window.image
        if task_model.fit == "resize":
            small = Image.fromarray(record["mask"].astype(np.int32))
            canvas[:] = np.asarray(small.resize(window.image_size[::-1], Image.Resampling.NEAREST))
        else:
            canvas[window.own] = record["mask"][window.own_within]
        if window.is_last:
            yield window.image, {"mask": canvas, "picture": task_model.masks.encode(canvas)}
