"""Finished weights, loaded once and run on any images."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...models import Grid, InputError
from ...models.parallel import DirectTransport, World, host_generators_restored
from ..build import TaskModel
from ..config import Config
from ..data import ImageTransform, Shape, fits_in_bytes
from ..model_builder import ModelBuilder
from ..tasks import Attention, Classification, Distill, Features, Task, task_for
from .inputs import Inputs
from .map_sinks import MapFolder, MapSink, record_sink
from .maps import maps_for
from .predicting import Prediction, Record, records_for
from .settings import CannotPredict, Request
from .trained import trained_task_model


class Predictor:
    """Gives the predictions, features and attention of anything that `vit2d predict` takes.

    An image is a path, a PIL image, an array [height, width, channels] with a file's own values, or a file's bytes.
    A folder stands for its images. Every rank makes the same calls with the same images, and gets all results.

    Args:
        weights: a file, a folder, a run, a Hugging Face id or a timm name.
        best: take a run's best checkpoint, not its last.
        ema: take the averaged weights.
        grid: how to spread the model over the job's processes. By default, on the squarest grid.
        top: how many classes a classifier names for each image.
        classes: names for the head's rows. CLIP and SigLIP weights build a head from them, and from `templates`.
        config: a config file, which weights from a Task of your own need.
        overrides: config keys, such as `{"train.batch_size": 8}`.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str],
        *,
        best: bool = False,
        ema: bool = False,
        grid: Grid | None = None,
        top: int = 3,
        classes: Sequence[str] | None = None,
        templates: Sequence[str] = (),
        config: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        if top < 1:
            raise InputError(f"top should be a whole number from 1, not {top}")
        # Starting a loader's workers for each call would take longer than decoding a few images.
        keys = {"data.workers": 0, **(overrides or {}), **_keys_for(grid)}
        assignments = [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in keys.items()]
        config_file = None if config is None else os.fspath(config)
        prompts = [templates] if isinstance(templates, str) else templates
        request = Request(os.fspath(weights), best, ema, config_file, assignments, prompts)
        data = {} if classes is None else {"classes": classes}
        self._refusal: str | None = None
        with host_generators_restored():
            try:
                self._task_model = _load(request.config(request.task_name, data), top)
            except CannotPredict as error:
                self._refusal = str(error)
                self._task_model = _load(request.config(None, {}), top=None)

    @classmethod
    def for_command(cls, config: Config, top: int | None) -> Self:
        """Loads the config's weights. Without `top` it loads their ViT alone, for features."""
        predictor = cls.__new__(cls)
        predictor._refusal = None
        predictor._task_model = _load(config, top)
        return predictor

    @property
    def class_names(self) -> list[str]:
        """The names of the classes, tags or numbers, in the model's order."""
        return list(self._task_model.names)

    @property
    def gives_maps(self) -> bool:
        """Whether the model has an answer for each pixel."""
        return self._task_model.fields.main.is_dense

    def __call__(self, images: Any) -> list[Record]:
        """Returns a dict for each image, as `vit2d predict` writes it. That of a file starts with its `path`."""
        if self._refusal is not None:
            raise InputError(self._refusal)
        inputs = self._inputs(images)
        records = self._all_maps(inputs) if self.gives_maps else _all_records(self._task_model, inputs)
        return [
            record if index in inputs.in_memory else {"path": str(inputs.path(index)), **record}
            for index, record in records
        ]

    def features(self, images: Any, patches: bool = False) -> np.ndarray:
        """Returns what a head would read, [images, width], or with `patches` [images, patches, width]."""
        return self._stacked(Features(patches), images, "features")

    def attention(self, images: Any, block: int = -1) -> np.ndarray:
        """Returns a block's attention probabilities, [images, heads, queries, keys].

        The class token and the registers come first, and then the patches row by row.
        """
        depth = self._task_model.architecture.depth
        if not -depth <= block < depth:
            raise InputError(f"the model's blocks are 0 to {depth - 1}, so block cannot be {block}")
        return self._stacked(Attention(block % depth), images, "attention")

    def stream(self, inputs: Inputs, title: str | None, features: Features | None = None) -> Iterator[Prediction]:
        """Yields the files' predictions or `features` on rank 0, as they are made. The commands write these."""
        task_model = self._task_model if features is None else self._backbone_with(features)
        for index, record in records_for(task_model, inputs, on_all_ranks=False, title=title):
            yield Prediction(inputs.path(index), inputs.name(index), record)

    def write_maps(self, inputs: Inputs, folder: Path, title: str | None) -> int:
        """Has rank 0 write a file for each input as its parts are made, and returns their number there."""
        files = MapFolder(self._task_model, folder)

        def open_sink(index: int, size: Shape) -> MapSink:
            return files.sink(inputs.path(index), inputs.name(index), size)

        return sum(1 for _ in maps_for(self._task_model, inputs, open_sink, on_all_ranks=False, title=title))

    def _all_maps(self, inputs: Inputs) -> list[tuple[int, Record]]:
        def open_sink(index: int, size: Shape) -> MapSink:
            return record_sink(self._task_model, None if index in inputs.in_memory else inputs.path(index), size)

        with host_generators_restored():
            return sorted(maps_for(self._task_model, inputs, open_sink, on_all_ranks=True), key=itemgetter(0))

    def _inputs(self, images: Any) -> Inputs:
        task_model = self._task_model
        return Inputs.of(images, task_model.grid.world, task_model.architecture.num_frames, task_model.preprocessing)

    def _backbone_with(self, task: Task) -> TaskModel:
        """Returns the ViT alone with `task`. It sees one view of each image, where a segmenter's sees windows."""
        trained = self._task_model
        if trained.backbone is None:
            raise InputError("this model holds no ViT, so it has neither features nor attention")
        as_bytes = fits_in_bytes(trained.architecture, trained.preprocessing, training=False)
        transform = ImageTransform(trained.architecture, trained.preprocessing, trained.config.data, as_bytes=as_bytes)
        setup = replace(trained.setup, image_transform=lambda training: transform)
        return replace(trained, task=task, model=trained.backbone, setup=setup, output_layouts={})

    def _stacked(self, task: Task, images: Any, name: str) -> np.ndarray:
        inputs = self._inputs(images)
        if not len(inputs):
            raise InputError("no images were given")
        rows = {index: record[name] for index, record in _all_records(self._backbone_with(task), inputs)}
        skipped = [index for index in range(len(inputs)) if index not in rows]
        if skipped:
            raise InputError(f"image {skipped[0]} is damaged, and skipping it would shift the rows of all later ones")
        return np.stack(list(rows.values()))


def _load(config: Config, top: int | None) -> TaskModel:
    world = World(config.parallel.device, config.parallel.timeout)
    builder = ModelBuilder.for_inference(config, world)
    task = Features() if top is None else task_for(config.task)
    if isinstance(task, Classification | Distill) and top is not None:
        task.top = top
    return trained_task_model(builder, world, task, config.data.classes, replace_names=True)


def _all_records(task_model: TaskModel, inputs: Inputs) -> list[tuple[int, Record]]:
    with host_generators_restored():  # a DataLoader draws its seed from torch's global generator
        return list(records_for(task_model, inputs, on_all_ranks=True))


def _keys_for(grid: Grid | None) -> dict[str, Any]:
    if grid is None:
        return {}
    if not isinstance(grid, Grid):
        raise InputError(f"grid should be a vit2d.models.Grid, such as Grid(2, 2), not {grid!r}")
    return {
        "parallel.grid": f"{grid.rows}x{grid.cols}",
        "parallel.token_split": grid.token_split,
        "parallel.device": grid.device.type,
        "parallel.timeout": grid.world.timeout.total_seconds(),
        "parallel.transport": "direct" if isinstance(grid.transport, DirectTransport) else "native",
    }
