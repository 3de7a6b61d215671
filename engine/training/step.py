"""The forward and backward passes of one step."""

import torch
from torch import Tensor

from ...models import InputError
from ...models.parallel import Place, Unit, sum_over_ranks, weights_held
from ..build import Network
from ..data import Batch
from ..tasks import each_sample


def accumulate_gradients(
    network: Network, units: list[Unit], batch: Batch, parts: int, factor: float | Tensor
) -> Tensor:
    """Returns this row's term of the global batch's loss, and leaves the gradient of `factor` times that."""
    task, weight, terms = network.task, _global_weight(network, batch), []
    with weights_held(units):
        for number, part in enumerate(batch.parts(parts), start=1):
            for unit in units:
                unit.set_last_micro_batch(number == parts)
            with network.grid.at(Place(part.step, part.first_sample), network.options.seed):
                losses = each_sample(task, "loss", task.loss(task.forward(network.model, part), part), part)
            if not losses.requires_grad:
                raise InputError(f"{type(task).__name__}.loss does not depend on any weight that is trained")
            term = torch.where(part.valid, losses, 0).sum() / weight
            (term * factor).backward()
            terms.append(term.detach())
    return sum(terms[1:], start=terms[0])


def _global_weight(network: Network, batch: Batch) -> int | Tensor:
    """It follows from the targets, so it is known before the first pass, and the host never reads it."""
    weights = network.task.weight(batch)
    if weights is None:
        return batch.global_size
    own = torch.where(batch.valid, each_sample(network.task, "weight", weights, batch), 0).sum(dtype=torch.float64)
    total = sum_over_ranks(network.grid, own[None])[0] / network.grid.ranks_a_share
    return torch.where(total > 0, total, 1)  # a batch may have nothing but ignored pixels
