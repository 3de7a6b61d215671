"""The forward and backward passes of one step."""

import torch
from torch import Tensor

from ...models import InputError
from ...models.parallel import FsdpGroup, RngKey, sum_over_ranks, weights_held
from ..build import TaskModel
from ..data import Batch
from ..tasks import each_sample


def accumulate_gradients(
    task_model: TaskModel, units: list[FsdpGroup], batch: Batch, parts: int, factor: float | Tensor
) -> Tensor:
    """Returns this row's term of the global batch's loss, and leaves the gradient of `factor` times that."""
    task, weight, terms = task_model.task, _global_weight(task_model, batch), []
    with weights_held(units):
        for number, part in enumerate(batch.parts(parts), start=1):
            for unit in units:
                unit.set_last_micro_batch(number == parts)
            with task_model.grid.at(RngKey(part.step, part.first_sample), task_model.options.seed):
                losses = each_sample(task, "loss", task.loss(task.forward(task_model.model, part), part), part)
            if not losses.requires_grad:
                raise InputError(f"{type(task).__name__}.loss does not depend on any weight that is trained")
            term = torch.where(part.valid, losses, 0).sum() / weight
            (term * factor).backward()
            terms.append(term.detach())
    return sum(terms[1:], start=terms[0])


def _global_weight(task_model: TaskModel, batch: Batch) -> int | Tensor:
    """It follows from the targets, so it is known before the first pass, and the host never reads it."""
    weights = task_model.task.weight(batch)
    if weights is None:
        return batch.global_size
    own = torch.where(batch.valid, each_sample(task_model.task, "weight", weights, batch), 0).sum(dtype=torch.float64)
    total = sum_over_ranks(task_model.grid, own[None])[0] / task_model.grid.ranks_per_batch_shard
    return torch.where(total > 0, total, 1)  # a batch may have nothing but ignored pixels
