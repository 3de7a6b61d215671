"""Predicting a class or numbers for every pixel of inputs of any size, part by part."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ...models import InputError
from ..build import TaskModel
from ..data import Batch, Extent, Shape, Windows, box
from ..loaders import EvalLoader, build_eval_loader
from .blending import Blender
from .evaluation import batches_of, evaluating
from .inputs import Inputs
from .map_sinks import MapSink
from .predicting import Record, predicted


class _Part(NamedTuple):
    image: int
    extent: Extent
    values: np.ndarray | None  # classes as [*sides], or [numbers, *sides]; None if the image is damaged here


def maps_for(
    task_model: TaskModel,
    inputs: Inputs,
    open_sink: Callable[[int, Shape], MapSink],
    on_all_ranks: bool,
    title: str | None = None,
) -> Iterator[tuple[int, Record]]:
    """Hands each input's parts to a sink, and yields its index and the sink's record once it is whole.

    Inputs finish in no fixed order. Every rank iterates. Unless `on_all_ranks`, only rank 0 has sinks.
    """
    loader = build_eval_loader(task_model, inputs, labelled=False, whole_batches=False)
    assert loader.windows is not None
    sinks: dict[int, MapSink] = {}
    pixels_left: dict[int, int] = {}
    damaged = set()
    try:
        for image, extent, values in _parts(task_model, loader, on_all_ranks, title):
            if values is None:
                damaged.add(image)
                if image in sinks:
                    sinks.pop(image).discard()
            if values is None or image in damaged:
                continue
            if image not in sinks:
                size = loader.windows.sizes[image].own
                sinks[image] = open_sink(image, size)
                pixels_left[image] = math.prod(size)
            sinks[image].write(extent, values)
            pixels_left[image] -= math.prod(side.stop - side.start for side in extent)
            if not pixels_left[image]:
                record = sinks[image].finish()
                del sinks[image], pixels_left[image]
                yield image, record
    finally:
        for sink in sinks.values():
            sink.discard()


def _parts(task_model: TaskModel, loader: EvalLoader, on_all_ranks: bool, title: str | None) -> Iterator[_Part]:
    assert loader.windows is not None
    world = task_model.grid.world
    collect = world.collect if on_all_ranks else world.collect_on_first
    blender = None if loader.blocks is None else Blender(task_model, loader.blocks)
    with evaluating(task_model):
        for batch in batches_of(loader, title):
            own = _whole_windows(task_model, loader.windows, batch) if blender is None else _blended(blender, batch)
            for damage in batch.damaged:
                warnings.warn(f"skipped: {damage}", stacklevel=1)
            for share in collect(own):
                yield from share


def _blended(blender: Blender, batch: Batch) -> list[_Part]:
    results = blender.run(batch)
    valid = batch.valid.tolist()
    parts = []
    for position, window, _, piece in results:
        if not valid[position]:
            parts.append(_Part(window.image, (), None))
        elif piece is not None:
            ((values,),) = (record.values() for record in blender.task.predict(*blender.outputs(piece.values, {})))
            parts.append(_Part(piece.image, piece.extent, values))
    return parts


def _whole_windows(task_model: TaskModel, windows: Windows, batch: Batch) -> list[_Part]:
    """Returns each window's own pixels, as `Task.predict` gives them."""
    key = "values" if task_model.fields.main.has_units else "mask"
    records = predicted(task_model, batch)
    if any(key not in record for record in records):
        raise InputError(f"{type(task_model.task).__name__}.predict should give `{key}` for each sample's pixels")
    if not task_model.grid.is_shard_leader:
        return []
    parts = []
    for index, (record, is_valid) in enumerate(zip(records, batch.valid.tolist(), strict=True), batch.first_index):
        window = windows.window(index)
        values = np.asarray(record[key])
        if task_model.fit == "resize":
            values = _resized(values, windows.sizes[window.image].own)
        parts.append(_Part(window.image, window.own, values[box(window.own_within)] if is_valid else None))
    return parts


def _resized(values: np.ndarray, size: Shape) -> np.ndarray:
    if values.ndim == 2:
        classes = Image.fromarray(values.astype(np.int32)).resize((size[1], size[0]), Image.Resampling.NEAREST)
        return np.asarray(classes, np.int16)
    return F.interpolate(torch.from_numpy(values)[None], size, mode="bilinear")[0].numpy()
