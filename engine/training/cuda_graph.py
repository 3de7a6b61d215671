"""`train.cuda_graph`: a step's passes, collectives and update as one CUDA graph, which the host only has to launch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...models import InputError
from ...models.layers import Dropout2D
from ...models.parallel import FixedInputs, fsdp_groups
from ..build import TaskModel
from ..config import Config
from ..data import Batch
from ..tasks import Task
from .optimization import Optimization
from .step import Losses, accumulate_gradients

# Attention's backward pass adds in no fixed order, and Adam's first step magnifies that where a gradient is nearly 0.
_LOSS_TOLERANCE = 1e-3
_NORM_TOLERANCE = 1e-2
_UPDATE_TOLERANCE = 0.2


def capture_obstacle(config: Config, task: Task, model: nn.Module, is_gpu: bool) -> str | None:
    """Returns why a replay of this job's step could not do what the step does, or None if it could."""
    has_dropout = any(isinstance(layer, Dropout2D) and layer.rate for layer in model.modules())
    obstacles = {
        "it needs a GPU": not is_gpu,
        "a replay would not run the code of a Task of your own": config.task.own is not None,
        f"the step of {config.task.name} changes as the run goes on": not type(task).is_capturable,
        "optimizer.final_weight_decay changes the update each step": config.optimizer.final_weight_decay is not None,
        "parallel.offload updates the weights on the host": config.parallel.offload,
        "dropout needs a new seed in each layer, which CUDA cannot capture (drop-path is fine)": has_dropout,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def refuse_uncapturable(config: Config, task: Task, model: nn.Module, is_gpu: bool) -> None:
    """Raises InputError if the config asks for a graph that cannot be captured."""
    reason = capture_obstacle(config, task, model, is_gpu) if config.train.cuda_graph else None
    if reason is not None:
        raise InputError(f"this run cannot use train.cuda_graph: {reason}. Set it to false.")


@dataclass(frozen=True)
class _Outcome:
    """What a step gave, on the host."""

    loss: float
    norm: float
    weights: list[Tensor]


class StepGraph:
    """Captures the step for batches of `batch_size`. Take every step within `own_stream`, also an ordinary one."""

    def __init__(self, task_model: TaskModel, optimization: Optimization, batch_size: int) -> None:
        self._task_model = task_model
        self._optimization = optimization
        self._batch_size = batch_size
        self._grid = task_model.grid
        self._fsdp_groups = fsdp_groups(task_model.model)
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        # What the graph reads, and what it writes.
        self._batch: Batch | None = None
        self._inputs = FixedInputs(self._grid.device, 0)
        self._outputs: tuple[Losses, Tensor] | None = None

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Works on the stream of the capture. Autograd would go back to any other on which an earlier step ran."""
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    def prepare(self, batch: Batch) -> bool:
        """Returns whether the batch's step is to be replayed, and captures it if need be. It changes no weight.

        An epoch's short last batch takes an ordinary step, which needs the graph's memory.
        """
        if batch.global_size != self._batch_size:
            self._free_memory()
            return False
        if self._batch is None or self._batch.inputs.shape != batch.inputs.shape:
            self._free_memory()
            self._capture_and_check(batch)
        elif self._graph is None:
            self._capture()
        return True

    def replay(self, batch: Batch) -> tuple[Losses, Tensor]:
        """Takes the batch's step. Returns its losses and the gradient's norm, which the next replay overwrites."""
        outputs = self._replay(batch)
        self._optimization.average.update(batch.step)
        return outputs

    def close(self) -> None:
        """Destroys the graph. NCCL cannot shut down while one holds its kernels.

        It does not wait for the device: no timeout covers a replayed collective whose peer is gone.
        """
        if self._graph is not None:
            self._graph.reset()
        self._graph = None
        self._outputs = None

    def _free_memory(self) -> None:
        """Destroys the graph once it has run, and returns its pool to the device."""
        if self._graph is not None:
            self._grid.world.barrier()  # every peer has launched its replay, or this times out
            self._stream.synchronize()
            self.close()
            torch.cuda.empty_cache()

    def _replay(self, batch: Batch) -> tuple[Losses, Tensor]:
        assert self._graph is not None
        assert self._batch is not None
        assert self._outputs is not None
        self._batch.inputs.copy_(batch.inputs)
        self._batch.valid.copy_(batch.valid)
        for name, target in self._batch.targets.items():
            target.copy_(batch.targets[name])
        self._inputs.fill(batch.step)
        self._graph.replay()
        return self._outputs

    def _step(self, batch: Batch) -> tuple[Losses, Tensor]:
        """Runs the host's code of a step, with all that it draws in fixed buffers."""
        accumulation = self._task_model.config.train.accumulation
        self._grid.fixed_inputs = self._inputs
        try:
            factor = self._optimization.loss_factor
            losses = accumulate_gradients(self._task_model, self._fsdp_groups, batch, accumulation, factor)
            return losses, self._optimization.update_weights(batch.step, wants_norm=True)
        finally:
            self._grid.fixed_inputs = None

    def _capture(self) -> None:
        assert self._batch is not None
        graph = torch.cuda.CUDAGraph()
        # The loader's and the checkpoints' threads go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            self._outputs = self._step(self._batch)
        self._graph = graph

    def _capture_and_check(self, batch: Batch) -> None:
        """Takes the step ordinarily and then by replay, undoes each, and raises on all ranks if they differ on any."""
        self._inputs = FixedInputs(self._grid.device, batch.step)
        start = [tensor.to("cpu", copy=True) for tensor in self._optimization.updated_tensors()]
        with self._undone(start):
            ordinary = self._outcome(*self._step(batch))  # it also compiles, and sets up NCCL and cuDNN

        # Another step's number and no data, so that the check fails if the graph has kept anything of them.
        self._inputs.allocate()
        self._batch = replace(
            batch,
            step=batch.step + 1,
            inputs=torch.zeros_like(batch.inputs),
            targets={name: torch.zeros_like(target) for name, target in batch.targets.items()},
            valid=torch.zeros_like(batch.valid),
        )
        self._capture()
        with self._undone(start):
            replayed = self._outcome(*self._replay(batch))

        differences = self._grid.world.collect(_difference(ordinary, replayed, start))
        for difference in filter(None, differences):
            raise InputError(
                f"a replay of step {batch.step} differs from the ordinary step: {difference}. "
                "Set train.cuda_graph=false."
            )

    @contextmanager
    def _undone(self, start: list[Tensor]) -> Iterator[None]:
        """Puts the weights, the optimizer's state and the loss scale back to `start` on leaving."""
        try:
            yield
        finally:
            with torch.no_grad():
                for tensor, values in zip(self._optimization.updated_tensors(), start, strict=True):
                    tensor.copy_(values)

    def _outcome(self, losses: Losses, norm: Tensor) -> _Outcome:
        weights = [weight.detach().to("cpu", copy=True) for weight in self._optimization.weight_shards()]
        return _Outcome(losses["loss"].item(), norm.item(), weights)


def _difference(ordinary: _Outcome, replayed: _Outcome, start: list[Tensor]) -> str | None:
    """Returns how the two differ on this rank, beyond rounding. In fp16, both may overflow."""
    numbers = [
        ("the loss", replayed.loss, ordinary.loss, _LOSS_TOLERANCE),
        ("the gradient's norm", replayed.norm, ordinary.norm, _NORM_TOLERANCE),
    ]
    for name, found, expected, tolerance in numbers:
        is_either_finite = math.isfinite(found) or math.isfinite(expected)
        if is_either_finite and not math.isclose(found, expected, rel_tol=tolerance):
            return f"{name} is {found:.6g} and should be {expected:.6g}"
    update = _distance(ordinary.weights, start)
    error = _distance(ordinary.weights, replayed.weights)
    if math.isfinite(update) and not error <= _UPDATE_TOLERANCE * update:
        return f"the weights are off by {error:.3g}, in an update of {update:.3g}"
    return None


def _distance(weights: list[Tensor], others: list[Tensor]) -> float:
    return math.hypot(*(torch.dist(weight, other).item() for weight, other in zip(weights, others, strict=False)))
