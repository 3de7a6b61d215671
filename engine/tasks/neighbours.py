"""Classification by the k nearest training samples, as DINO scores a backbone. Nothing is trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import Grid
from ...models.layers import at_least_fp32
from ..data import Batch
from .classification import Classification
from .task import Setup

_TEMPERATURE = 0.07


class NeighbourBank:
    """Labelled features. Neighbours by cosine similarity vote with the weight exp(similarity / 0.07).

    Each rank keeps its own part of the features, and searches that for every query.
    """

    def __init__(self, grid: Grid, classes: int, k: int) -> None:
        self._grid = grid
        self._classes = classes
        self._k = k
        self._features: list[Tensor] = []
        self._labels: list[Tensor] = []

    def add(self, features: Tensor, batch: Batch) -> None:
        """Keeps a batch's features and labels. The data's first batch empties the bank.

        The ranks that hold the same samples share them out.
        """
        if batch.step == 1:
            self._features = []
            self._labels = []
        ranks = self._grid.ranks_per_batch_shard
        own = slice(self._grid.rank % ranks, None, ranks)
        self._features.append(_unit(features)[batch.valid][own].clone())
        self._labels.append(batch.targets["label"][batch.valid][own].clone())

    def votes(self, features: Tensor) -> Tensor:
        """Returns each class's share of the votes, [samples, classes]. All ranks call this."""
        if len(self._features) > 1:
            self._features = [torch.cat(self._features)]
            self._labels = [torch.cat(self._labels)]
        grid = self._grid
        queries = grid.gather(_unit(features))
        local = (queries @ self._features[0].T).topk(min(self._k, len(self._features[0])))
        local_labels = self._labels[0][local.indices]
        per_rank = grid.world.collect((local.values.cpu().numpy(), local_labels.cpu().numpy()))
        # Both are [this row's samples, the candidates of all ranks].
        similarities = grid.split(torch.cat([torch.from_numpy(values) for values, _ in per_rank], dim=1))
        labels = grid.split(torch.cat([torch.from_numpy(classes) for _, classes in per_rank], dim=1))
        nearest = similarities.topk(min(self._k, similarities.shape[1]))
        votes = torch.zeros(len(labels), self._classes, dtype=torch.float64, device=grid.device)
        weights = (nearest.values.double() / _TEMPERATURE).softmax(1)
        return votes.scatter_add_(1, labels.gather(1, nearest.indices), weights)


class NearestNeighbours(Classification):
    """Scores a backbone's pooled features by the votes of all training samples."""

    def __init__(self, k: int) -> None:
        self._k = k

    def build(self, setup: Setup) -> nn.Module:
        self.set_up_classes(setup, len(setup.names))
        self._bank = NeighbourBank(setup.grid, len(setup.names), self._k)
        return setup.backbone(num_classes=0)

    def remember(self, model: nn.Module, batch: Batch) -> None:
        self._bank.add(model(batch.inputs), batch)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns the logarithm of each class's share of the votes."""
        return self._bank.votes(model(batch.inputs)).log()


def _unit(features: Tensor) -> Tensor:
    return F.normalize(at_least_fp32(features), dim=1)
