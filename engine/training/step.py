"""The forward and backward passes of one step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...models import InputError
from ...models.parallel import FsdpGroup, NeedsWholeBatch, sum_over_ranks, weights_held
from ..build import TaskModel
from ..data import Batch
from ..inference import evaluating
from ..micro_batches import OutputLayout, SavedBuffers, WholeBatchOutputs, forward, running
from ..tasks import each_sample, named_losses
from .moving_average import MovingAverage

Losses = dict[str, Tensor]  # `loss`, and `loss_NAME` for each named term: this row's part of the global batch's value


def with_teachers_targets(task_model: TaskModel, teacher: MovingAverage, batch: Batch, accumulation: int) -> Batch:
    """Runs `Task.teach` on each micro-batch with the teacher's weights, and returns the batch with its results."""
    parts = []
    with teacher.in_place_of_weights(), evaluating(task_model):
        for micro_batch in batch.micro_batches(accumulation):
            with running(task_model, micro_batch, is_part=accumulation > 1):
                parts.append(task_model.task.teach(task_model.model, micro_batch))
    taught = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return replace(batch, targets=batch.targets | taught)


def accumulate_gradients(
    task_model: TaskModel, groups: list[FsdpGroup], batch: Batch, accumulation: int, factor: float | Tensor
) -> Losses:
    """Runs the batch as `accumulation` micro-batches, and leaves the gradient of `factor` times its loss."""
    weight = _global_weight(task_model, batch)
    micro_batches = batch.micro_batches(accumulation)
    with weights_held(groups):
        if batch.training not in task_model.output_layouts:
            losses = _one_by_one(task_model, groups, micro_batches, weight, factor)
            if losses is not None:
                return losses
        return _whole_batch(task_model, groups, batch, micro_batches, weight, factor)


def _one_by_one(
    task_model: TaskModel,
    groups: Sequence[FsdpGroup],
    micro_batches: list[Batch],
    weight: int | Tensor,
    factor: float | Tensor,
) -> Losses | None:
    """Runs forward, loss and backward on each micro-batch. Returns None if the loss turns out to need them all."""
    is_part = len(micro_batches) > 1
    buffers = SavedBuffers(task_model.model) if is_part else None
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for number, micro_batch in enumerate(micro_batches):
        _set_last_micro_batch(groups, number == len(micro_batches) - 1)
        try:
            with running(task_model, micro_batch, is_part):
                outputs = forward(task_model, micro_batch)
                losses = _losses(task_model, outputs, micro_batch, weight)
        except NeedsWholeBatch:
            if number > 0:
                raise InputError(
                    f"{type(task_model.task).__name__}.loss calls a collective in some micro-batches and not in others"
                ) from None
            assert buffers is not None
            buffers.restore()
            task_model.output_layouts[micro_batch.training] = OutputLayout.of(task_model, micro_batch, outputs)
            return None
        del outputs  # or they would outlive the backward pass
        (losses["loss"] * factor).backward()
        for name, loss in losses.items():
            parts[name].append(loss.detach())
    return {name: sum(values[1:], start=values[0]) for name, values in parts.items()}


def _whole_batch(
    task_model: TaskModel,
    groups: Sequence[FsdpGroup],
    batch: Batch,
    micro_batches: list[Batch],
    weight: int | Tensor,
    factor: float | Tensor,
) -> Losses:
    """Takes the loss on the outputs of all micro-batches, and then redoes each with its share of the gradient."""
    joined = WholeBatchOutputs(task_model, micro_batches)
    _set_last_micro_batch(groups, False)  # the loss itself may run a part of the model
    with running(task_model, batch):
        losses = _losses(task_model, joined.outputs, batch, weight)
    (losses["loss"] * factor).backward()
    for number in range(len(micro_batches)):
        _set_last_micro_batch(groups, number == len(micro_batches) - 1)
        joined.backward(number)
    return {name: loss.detach() for name, loss in losses.items()}


def _losses(task_model: TaskModel, outputs: Any, batch: Batch, weight: int | Tensor) -> Losses:
    task = task_model.task
    each = named_losses(task, outputs, batch)
    if not each["loss"].requires_grad:
        raise InputError(f"{type(task).__name__}.loss does not depend on any weight that is trained")
    return {name: torch.where(batch.valid, losses, 0).sum() / weight for name, losses in each.items()}


def _set_last_micro_batch(groups: Sequence[FsdpGroup], is_last: bool) -> None:
    """Tells FSDP to reduce-scatter the gradients after the last micro-batch only."""
    for group in groups:
        group.set_last_micro_batch(is_last)


def _global_weight(task_model: TaskModel, batch: Batch) -> int | Tensor:
    """Returns the divisor of the loss. It follows from the targets, so it is known at once, and stays on the device."""
    task = task_model.task
    grid = task_model.grid
    weights = task.weight(batch)
    if weights is None:
        return batch.global_size
    own = torch.where(batch.valid, each_sample(task, "weight", weights, batch), 0).sum(dtype=torch.float64)
    total = sum_over_ranks(grid, own[None])[0] / grid.ranks_per_batch_shard
    return torch.where(total > 0, total, 1)  # a batch may have nothing but ignored pixels
