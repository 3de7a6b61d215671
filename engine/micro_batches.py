"""Running a Task on micro-batches, also where its loss needs the whole batch.

A loss that couples samples, such as a contrastive one, would change if it saw one micro-batch at a time. So the outputs
of all micro-batches are computed first, without a graph, and the loss is taken on all of them. In training, each
micro-batch is then run again, and gets its share of that loss's gradient (Gao et al., 2021, "GradCache").

No Task has to declare this. The first time that its loss calls a collective over the batch, `NeedsWholeBatch` says so.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..models import InputError
from ..models.parallel import NeedsWholeBatch, RngKey
from ..models.parallel.torch_internals import tree_flatten, tree_unflatten
from .build import TaskModel
from .data import Batch

T = TypeVar("T")


@contextmanager
def running(task_model: TaskModel, batch: Batch, is_part: bool = False) -> Iterator[None]:
    """Tells the grid which samples run within. If they are only a part of the batch, collectives over it raise."""
    grid = task_model.grid
    if batch.training:
        key = RngKey(batch.step, batch.first_sample)
        seed = task_model.options.seed
    else:  # so a sample's draws are the same in every validation, and with any batch size
        key = RngKey(0, batch.first_index)
        seed = 0
    guard: AbstractContextManager[None] = grid.batch_incomplete() if is_part else nullcontext()
    with grid.at(key, seed, batch.shares), guard:
        yield


def forward(task_model: TaskModel, batch: Batch) -> Any:
    """Returns the Task's outputs. Call it within `running`."""
    task = task_model.task
    try:
        return task.forward(task_model.model, batch)
    except NeedsWholeBatch:
        raise InputError(
            f"{type(task).__name__} calls grid.gather, grid.sum or grid.mean within `forward`, where it would see one "
            "micro-batch at a time. Move that to `loss`, which gets the whole batch, or set train.accumulation=1 and "
            "name a parallel.grid."
        ) from None


class SavedBuffers:
    """The values of a model's buffers, so that a forward pass that is to be repeated can be undone."""

    def __init__(self, model: nn.Module) -> None:
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]

    def restore(self) -> None:
        for buffer, values in self._buffers:
            buffer.detach().copy_(values)


@dataclass(frozen=True)
class OutputLayout:
    """How the outputs of micro-batches are joined. Each list has an entry for each leaf of the nested outputs."""

    has_sample_rows: list[bool]  # if not, it is the same for all samples, as a learnt temperature is
    requires_grad: list[bool]

    @classmethod
    def of(cls, task_model: TaskModel, micro_batch: Batch, outputs: Any) -> "OutputLayout":
        """Finds it from one micro-batch's outputs, and from those of another number of samples."""
        name = type(task_model.task).__name__
        for attribute, value in vars(task_model.task).items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                raise InputError(
                    f"{name}.{attribute} holds the results of one micro-batch, and the loss needs the whole batch. "
                    "Return it from `forward`."
                )
        trial = _with_other_length(micro_batch)
        buffers = SavedBuffers(task_model.model)
        with torch.no_grad(), running(task_model, trial, is_part=True):
            trial_leaves = tree_flatten(forward(task_model, trial))[0]
        buffers.restore()

        leaves = tree_flatten(outputs)[0]
        lengths = (len(micro_batch.inputs), len(trial.inputs))
        has_sample_rows = [
            _has_sample_rows(name, leaf, other, lengths) for leaf, other in zip(leaves, trial_leaves, strict=True)
        ]
        return cls(has_sample_rows, [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves])


class WholeBatchOutputs:
    """The outputs of all micro-batches, joined. They are leaves of autograd, and so collect the loss's gradient."""

    def __init__(self, task_model: TaskModel, micro_batches: list[Batch]) -> None:
        self._task_model = task_model
        self._micro_batches = micro_batches
        self._layout: OutputLayout = task_model.output_layouts[micro_batches[0].training]
        buffers = SavedBuffers(task_model.model)
        each_leaves = []
        for micro_batch in micro_batches:
            with torch.no_grad(), running(task_model, micro_batch, is_part=True):
                leaves, structure = tree_flatten(forward(task_model, micro_batch))
            if micro_batch is not micro_batches[-1]:  # one copy is enough of what all samples share, which may be large
                leaves = [
                    leaf if rows else None for leaf, rows in zip(leaves, self._layout.has_sample_rows, strict=True)
                ]
            each_leaves.append(leaves)
        buffers.restore()  # BatchNorm's statistics are updated when the micro-batches run again

        self._leaves = []
        for number, parts in enumerate(zip(*each_leaves, strict=True)):
            leaf = torch.cat(parts) if self._layout.has_sample_rows[number] else parts[-1]
            if self._layout.requires_grad[number]:
                leaf = leaf.detach().clone().requires_grad_()
            self._leaves.append(leaf)
        self.outputs = tree_unflatten(self._leaves, structure)

    def backward(self, number: int) -> None:
        """Runs a micro-batch again, with a graph, and propagates its share of the outputs' gradient."""
        micro_batch = self._micro_batches[number]
        with running(self._task_model, micro_batch, is_part=True):
            leaves = tree_flatten(forward(self._task_model, micro_batch))[0]
        if [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves] != self._layout.requires_grad:
            raise InputError(
                f"which of {type(self._task_model.task).__name__}'s outputs have a gradient has changed during the "
                "run. Under accumulation, a loss that needs the whole batch cannot follow that."
            )
        start = micro_batch.first_sample - self._micro_batches[0].first_sample
        tensors = []
        gradients = []
        for leaf, joined, has_sample_rows in zip(leaves, self._leaves, self._layout.has_sample_rows, strict=True):
            if not isinstance(joined, Tensor) or not joined.requires_grad:
                continue
            # An output that the loss ignores still starts the backward pass, in which FSDP reduces the gradients.
            gradient = torch.zeros_like(joined) if joined.grad is None else joined.grad
            if has_sample_rows:
                gradient = gradient[start : start + len(micro_batch.inputs)]
            elif number > 0:
                gradient = torch.zeros_like(gradient)
            tensors.append(leaf)
            gradients.append(gradient)
        torch.autograd.backward(tensors, gradients)


def map_outputs(task_model: TaskModel, batch: Batch, function: Callable[[Any, Batch], T]) -> list[T]:
    """Returns `function(outputs, batch)` of each micro-batch, or of them all at once if it needs the whole batch.

    This is for evaluation, which has no backward pass.
    """
    micro_batches = batch.micro_batches(task_model.config.train.accumulation)
    if batch.training not in task_model.output_layouts:
        results = []
        for micro_batch in micro_batches:
            try:
                with running(task_model, micro_batch, is_part=len(micro_batches) > 1):
                    outputs = forward(task_model, micro_batch)
                    results.append(function(outputs, micro_batch))
            except NeedsWholeBatch:
                task_model.output_layouts[batch.training] = OutputLayout.of(task_model, micro_batch, outputs)
                break
        else:
            return results
    joined = WholeBatchOutputs(task_model, micro_batches)
    with running(task_model, batch):
        return [function(joined.outputs, batch)]


def _with_other_length(batch: Batch) -> Batch:
    """Returns a batch of two or three copies of the first sample, whichever is not its length. None stay none."""

    def other(length: int) -> int:
        if length == 0:
            return 0
        return 3 if length == 2 else 2

    rows = torch.zeros(other(len(batch.inputs)), dtype=torch.long, device=batch.inputs.device)
    return replace(
        batch,
        inputs=batch.inputs[rows],
        targets={name: target[rows] for name, target in batch.targets.items()},
        valid=batch.valid[rows],
        shares=batch.shares and tuple(other(share) for share in batch.shares),
    )


def _has_sample_rows(task_name: str, leaf: Any, other: Any, lengths: tuple[int, int]) -> bool:
    """Returns whether an output has a row for each sample, from its values for two numbers of samples."""
    if isinstance(leaf, Tensor):
        if leaf.ndim and (len(leaf), len(other)) == lengths and leaf.shape[1:] == other.shape[1:]:
            return True
        if leaf.shape == other.shape:
            return False
        found = f"one has the shape {list(leaf.shape)} for {lengths[0]} samples"
    elif leaf is None or isinstance(leaf, str | int | float):
        return False
    else:
        found = f"one is a {type(leaf).__name__}"
    raise InputError(
        f"the loss of {task_name} needs the whole batch, so the outputs of micro-batches are joined. They should be "
        f"tensors with a row for each sample, alone or in tuples, lists and dicts, and {found}."
    )
