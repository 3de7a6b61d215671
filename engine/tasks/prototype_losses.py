"""The terms of DINOv2's loss. Logits exist only for a chunk of the tokens, and for one column's prototypes.

A teacher's distribution is `softmax(logits / temperature + bias)`. Centring and Sinkhorn differ only in that bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...models import Grid
from ...models.decoders import LOGITS_PER_CHUNK, Projected
from ...models.parallel import Axis

STUDENT_TEMPERATURE = 0.1
_SINKHORN_ROUNDS = 3
_KOLEO_EPS = 1e-8


@dataclass(frozen=True)
class Teaching:
    """The teacher's distributions over the prototypes, before they are multiplied out."""

    vectors: Tensor  # [items, views, bottleneck]
    prototypes: Tensor  # [this column's prototypes, bottleneck], divided by the temperature
    bias: Tensor  # [this column's prototypes]

    def distributions(self, vectors: Tensor, columns: Axis) -> Tensor:
        """Returns this column's share of the probabilities for some of the `vectors`."""
        logits = F.linear(vectors, self.prototypes, self.bias)
        return logits.sub_(_logsumexp(logits, columns)[..., None]).exp_()


def centred(teacher: Projected, temperature: float, centre: Tensor) -> Teaching:
    """Subtracts the `centre` of this column's logits."""
    bias = -centre.to(teacher.prototypes.dtype) / temperature
    return Teaching(teacher.vectors, teacher.prototypes / temperature, bias)


def balanced(teacher: Projected, temperature: float, counts: Tensor, grid: Grid) -> Teaching:
    """Spreads the global batch evenly over the prototypes, by Sinkhorn's rounds on the tokens that `counts`."""
    prototypes = teacher.prototypes / temperature
    # No logit exceeds its prototype's length, so exp cannot overflow.
    bias = -prototypes.norm(dim=1)
    for number in range(_SINKHORN_ROUNDS):
        teaching = Teaching(teacher.vectors, prototypes, bias)
        totals = torch.zeros_like(bias)
        for chunk in _chunks(teacher, grid):
            vectors = teacher.vectors[chunk]
            if number == 0:
                shares = F.linear(vectors, prototypes, bias).exp_()
            else:
                shares = teaching.distributions(vectors, grid.column_axis)
            totals += counts[chunk].flatten().to(shares.dtype) @ shares.flatten(0, 1)
        bias = bias - grid.sum(totals[None]).clamp(min=torch.finfo(bias.dtype).tiny).log()
    return Teaching(teacher.vectors, prototypes, bias)


def mean_logits(teacher: Projected, counts: Tensor, grid: Grid) -> Tensor:
    """Returns the mean of all columns' logits over the global batch's tokens that `counts`, and NaN without any."""
    weights = counts.to(teacher.vectors.dtype)[..., None]
    sums = grid.sum(torch.cat([teacher.vectors * weights, weights], dim=2).flatten(0, 1))
    return grid.column_axis.all_gather(teacher.prototypes @ (sums[:-1] / sums[-1]), teacher.total)


def cross_entropies(student: Projected, teaching: Teaching, pairs: Tensor, grid: Grid) -> Tensor:
    """Returns each item's sum of cross-entropies, where `pairs` [student's views, teacher's views] weighs them.

    The backward pass computes each chunk's logits again.
    """
    columns = grid.column_axis

    def of_chunk(vectors: Tensor, prototypes: Tensor, teachers_vectors: Tensor) -> Tensor:
        with torch.no_grad():
            targets = teaching.distributions(teachers_vectors, columns)
        # The sum of target x logit over the prototypes, without a second tensor of the logits' size.
        agreements = (pairs @ (targets @ prototypes) * vectors).sum((1, 2))
        return _logsumexp(F.linear(vectors, prototypes), columns) @ pairs.sum(1) - columns.all_reduce_output(agreements)

    vectors = student.vectors / STUDENT_TEMPERATURE
    recomputed = partial(checkpoint, of_chunk, use_reentrant=False, preserve_rng_state=False, early_stop=False)
    losses = [
        recomputed(vectors[chunk], student.prototypes, teaching.vectors[chunk]) for chunk in _chunks(student, grid)
    ]
    return torch.cat(losses)


def koleo(summaries: Tensor, valid: Tensor, first_sample: int, grid: Grid) -> Tensor:
    """Returns minus the logarithm of each sample's distance to its nearest other in the global batch.

    `summaries` is [samples, crops, width]. Each crop seeks among its own kind, and their terms are added.
    """
    own = F.normalize(summaries, dim=2, eps=_KOLEO_EPS)
    others = grid.gather(own)
    positions = torch.arange(len(others), device=own.device)
    may_be_nearest = grid.gather(valid.byte()).bool() & (positions != positions[first_sample:][: len(own), None])
    with torch.no_grad():
        cosines = torch.einsum("scw,ocw->sco", own, others)
        nearest = cosines.masked_fill_(~may_be_nearest[:, None], -2).argmax(2)
    neighbours = others.gather(0, nearest[..., None].expand_as(own))
    distances = F.pairwise_distance(own, neighbours, eps=_KOLEO_EPS)
    return -(distances + _KOLEO_EPS).log().sum(1) * may_be_nearest.any(1)


def _logsumexp(logits: Tensor, columns: Axis) -> Tensor:
    """Returns the logsumexp over all columns' prototypes."""
    return columns.all_gather_output(logits.logsumexp(-1, keepdim=True), columns.size).logsumexp(-1)


def _chunks(projected: Projected, grid: Grid) -> Iterator[slice]:
    """Yields at least one slice of the items, and the same ones in every column."""
    items, views, _ = projected.vectors.shape
    length = max(1, LOGITS_PER_CHUNK // (views * grid.column_axis.longest(projected.total)))
    for start in range(0, max(1, items), length):
        yield slice(start, start + length)
