"""Classifying by the k nearest training samples, as DINO scores a backbone. Nothing is trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import Batch
from .classification import Classification
from .task import Setup, precise

_TEMPERATURE = 0.07


class NearestNeighbours(Classification):
    """Neighbours by cosine similarity vote with the weight exp(similarity / 0.07).

    Each rank keeps its own part of the training samples' features, and searches that for every query.
    """

    def __init__(self, k: int) -> None:
        self._k = k
        self._features: list[Tensor] = []
        self._labels: list[Tensor] = []

    def build(self, setup: Setup) -> nn.Module:
        self._grid = setup.grid
        self.describe_classes(setup, len(setup.names))
        return setup.backbone(num_classes=0)

    def remember(self, model: nn.Module, batch: Batch) -> None:
        own = slice(self._grid.rank % self._grid.ranks_per_batch_shard, None, self._grid.ranks_per_batch_shard)
        self._features.append(_directions(model, batch)[batch.valid][own].clone())
        self._labels.append(batch.targets["label"][batch.valid][own].clone())

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """The logarithm of each class's share of the votes."""
        if len(self._features) > 1:
            self._features, self._labels = [torch.cat(self._features)], [torch.cat(self._labels)]
        grid, queries = self._grid, self._grid.gather(_directions(model, batch))
        own = (queries @ self._features[0].T).topk(min(self._k, len(self._features[0])))
        found = grid.world.collect((own.values.cpu().numpy(), self._labels[0][own.indices].cpu().numpy()))
        similarities, labels = (
            grid.split(torch.cat([torch.from_numpy(of_rank[part]) for of_rank in found], dim=1)) for part in range(2)
        )
        nearest = similarities.topk(min(self._k, similarities.shape[1]))
        votes = torch.zeros(len(labels), len(self.names), dtype=torch.float64, device=grid.device)
        votes.scatter_add_(1, labels.gather(1, nearest.indices), (nearest.values.double() / _TEMPERATURE).softmax(1))
        return votes.log()


def _directions(model: nn.Module, batch: Batch) -> Tensor:
    return F.normalize(precise(model(batch.inputs)), dim=1)
