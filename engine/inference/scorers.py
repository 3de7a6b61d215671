"""The two ways from a rank's batches to its results: sample by sample, or by the blended pieces of large images."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ...models import InputError
from ..build import TaskModel
from ..data import Batch, DamagedSample, Sample, Targets, Window, dense_targets, with_dense_targets
from ..loaders import EvalLoader
from ..micro_batches import map_outputs
from ..tasks import Example
from .blending import Blender, Piece
from .results import Results, example_of, on_host, shown_indices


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
        self._results: list[Results] = []
        self._report = Report()

    def add(self, batch: Batch) -> None:
        self._results += map_outputs(self._task_model, batch, self._measured)
        self._report.damaged += batch.damaged

    def report(self) -> Report:
        is_leader = self._task_model.grid.is_shard_leader
        return replace(self._report, results=Results.joined(self._results, on_host) if is_leader else None)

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
        self._results: list[Results] = []
        self._images: list[int] = []  # of each window
        self._valid: list[Tensor] = []
        self._report = Report()

    def add(self, batch: Batch) -> None:
        self._report.damaged += batch.damaged
        for position, window, values, piece in self._blender.run(batch):
            self._images.append(window.image)
            self._valid.append(batch.valid[position, None].clone())
            # The other ranks would wait for ever for one that raised, so a failure travels with the report.
            try:
                if window in self._shown:
                    self._keep_example(window, batch.inputs[position], values)
                if piece is not None and piece.image not in self._report.invalid_images:
                    self._results.append(self._measured(piece))
            except InputError as error:
                self._note(error, window.image)

    def report(self) -> Report:
        if self._valid:
            windows = zip(self._images, on_host(self._valid), strict=True)
            self._report.invalid_images |= {image for image, is_valid in windows if not is_valid}
        return replace(self._report, results=Results.joined(self._results, on_host) if self._results else None)

    def _measured(self, piece: Piece) -> Results:
        targets = self._targets(self._scenes[piece.image].labels(piece.extent))
        outputs, batch = self._blender.outputs(piece.values, targets)
        return Results.of(self._blender.task, outputs, replace(batch, samples_before=piece.image))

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
