"""The two ways from a rank's batches to its results: sample by sample, or by the blended pieces of large images."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models import InputError
from ..build import TaskModel
from ..data import Batch, DamagedSample, Sample, Targets, Window, dense_targets, with_dense_targets
from ..loaders import EvalLoader
from ..micro_batches import map_outputs
from ..tasks import Example
from .blending import Blender, Piece
from .results import Results, ResultTable, as_array, example_of, shown_indices


@dataclass
class Report:
    """What one rank sends to rank 0. Of the ranks with the same samples, only the leader has results."""

    results: Results | None = None
    examples: dict[int, Example] = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)
    invalid_images: set[int] = field(default_factory=set)  # that have a damaged part
    failure: str | None = None


class SampleScorer:
    """Measures each of the loader's samples on its own."""

    def __init__(self, task_model: TaskModel, loader: EvalLoader) -> None:
        self._task_model = task_model
        self._shown = shown_indices(task_model.task, loader.batches.order.size)
        self._results = ResultTable()
        self._report = Report()

    def add(self, batch: Batch) -> None:
        for results in map_outputs(self._task_model, batch, self._measured):
            self._results.append(results)
        self._report.damaged += batch.damaged

    def report(self) -> Report:
        is_leader = self._task_model.grid.is_shard_leader
        return replace(self._report, results=self._results.on_host() if is_leader else None)

    def _measured(self, outputs: Any, batch: Batch) -> Results:
        task = self._task_model.task
        results = Results.of(task, outputs, batch)
        rows = [index - batch.first_index for index in self._shown if self._task_model.grid.is_shard_leader]
        rows = [row for row in rows if 0 <= row < len(batch.inputs) and batch.valid[row]]
        predictions = task.predict(outputs, batch) if rows else []
        for row in rows:
            targets = {name: target[row] for name, target in batch.targets.items()}
            example = example_of(self._task_model, batch.inputs[row], targets, predictions[row])
            self._report.examples[batch.first_index + row] = example
        return results


class PieceScorer:
    """Measures each blended piece against its box of the mask, which it reads on the file's own grid."""

    def __init__(self, task_model: TaskModel, loader: EvalLoader) -> None:
        assert loader.blocks is not None
        windows = loader.blocks.windows
        self._task_model = task_model
        self._blender = Blender(task_model, loader.blocks)
        self._scenes = windows.scenes
        self._shown = {windows.window(index): index for index in shown_indices(task_model.task, len(windows))}
        # Both have a row for each image. Small tensors that outlived each piece would fragment the heap without end.
        self._totals: Results | None = None
        self._valid = torch.ones(len(windows.sizes), dtype=torch.bool, device=task_model.grid.device)
        self._measured_images: set[int] = set()
        self._report = Report()

    def add(self, batch: Batch) -> None:
        self._report.damaged += batch.damaged
        for position, window, values, piece in self._blender.run(batch):
            self._valid[window.image].logical_and_(batch.valid[position])
            # The other ranks would wait for ever for one that raised, so a failure travels with the report.
            try:
                if window in self._shown:
                    self._keep_example(window, batch.inputs[position], values)
                if piece is not None and piece.image not in self._report.invalid_images:
                    self._add_piece(piece)
            except InputError as error:
                self._note(error, window.image)

    def report(self) -> Report:
        self._report.invalid_images |= set(np.flatnonzero(~as_array(self._valid)).tolist())
        if self._totals is None:
            return self._report
        images = np.array(sorted(self._measured_images))
        results = self._totals.mapped(lambda rows: as_array(rows)[images])
        return replace(self._report, results=replace(results, samples=results.samples | {"index": images}))

    def _add_piece(self, piece: Piece) -> None:
        targets = self._targets(self._scenes[piece.image].labels(piece.extent))
        results = Results.of(self._blender.task, *self._blender.outputs(piece.values, targets))
        if self._totals is None:
            self._totals = results.mapped(self._zeros_for_each_image)
        for total, row in zip(self._totals.columns(), results.columns(), strict=True):
            total[piece.image].add_(row[0])
        self._measured_images.add(piece.image)

    def _zeros_for_each_image(self, row: Tensor) -> Tensor:
        dtype = torch.float64 if row.is_floating_point() else torch.int64
        return row.new_zeros(len(self._valid), *row.shape[1:], dtype=dtype)

    def _keep_example(self, window: Window, inputs: Tensor, values: Tensor) -> None:
        targets = self._targets(self._scenes[window.image].window(window.corner))
        (prediction,) = self._blender.task.predict(*self._blender.outputs(values, {}))
        self._report.examples[self._shown[window]] = example_of(self._task_model, inputs, targets, prediction)

    def _targets(self, sample: Sample) -> Targets:
        """Returns a checked sample's targets on the device, without waiting for it."""
        device = self._task_model.grid.device
        pinned = [target.pin_memory() if device.type == "cuda" else target for target in dense_targets(sample)]
        sample = with_dense_targets(sample, [target.to(device, non_blocking=True) for target in pinned])
        return self._blender.task.targets(sample["mask"])

    def _note(self, error: InputError, image: int) -> None:
        self._report.invalid_images.add(image)
        if isinstance(error, DamagedSample) and self._task_model.config.data.skip_damaged:
            self._report.damaged.append(str(error))
        elif self._report.failure is None:
            self._report.failure = str(error.refusal() if isinstance(error, DamagedSample) else error)
