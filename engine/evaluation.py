"""Scoring a model. Each sample counts exactly once, on every grid."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models import VisionTransformer2D
from ..models.parallel import units_of, weights_held
from .data.batches import SKIPPED, Batches


@dataclass(frozen=True)
class Scores:
    """One entry for each sample, in the data's order."""

    labels: np.ndarray
    predictions: np.ndarray
    in_top5: np.ndarray
    losses: np.ndarray
    indices: np.ndarray
    damaged: list[str]

    def summary(self, prefix: str = "val_") -> dict[str, float]:
        count = max(len(self.labels), 1)
        values = {
            "top1": 100 * int((self.labels == self.predictions).sum()) / count,
            "top5": 100 * int(self.in_top5.sum()) / count,
            "loss": float(self.losses.sum()) / count,
            "samples": len(self.labels),
        }
        values |= {"skipped": len(self.damaged)} if self.damaged else {}
        return {prefix + name: value for name, value in values.items()}

    def by_class(self, classes: int) -> tuple[np.ndarray, np.ndarray]:
        """For each class, how many samples were right and how many there were."""
        right = self.labels[self.labels == self.predictions]
        return np.bincount(right, minlength=classes), np.bincount(self.labels, minlength=classes)


@torch.no_grad()
def evaluate(
    model: VisionTransformer2D,
    batches: Batches,
    model_labels: Tensor | None = None,
    interrupted: Callable[[], bool] = lambda: False,
) -> Scores | None:
    """`model_labels` maps the data's labels to the model's. Returns None once all ranks are `interrupted`."""
    grid, was_training = model.grid, model.training
    model.eval()
    rows, damaged, offset = [], [], 0
    with weights_held(units_of(model)):
        for batch in batches.between(1, batches.order.steps_per_epoch):
            if interrupted():
                break
            logits, labels = model(batch.images).float(), batch.labels.clamp(min=0)
            labels = labels if model_labels is None else model_labels[labels]
            top = logits.topk(min(5, model.num_classes)).indices
            indices = offset + batch.first_sample + torch.arange(len(labels), device=grid.device)
            losses = F.cross_entropy(logits, labels, reduction="none")
            columns = (
                labels,
                logits.argmax(1),
                (top == labels[:, None]).any(1),
                losses,
                indices,
                batch.labels != SKIPPED,
            )
            rows.append(torch.stack([column.double() for column in columns], dim=1))
            damaged += batch.damaged
            offset += batch.global_size
    model.train(was_training)
    if len(rows) < batches.order.steps_per_epoch:
        return None
    own = torch.cat(rows).cpu().numpy()
    shares = grid.world.collect((own if grid.column_axis.index == 0 else own[:0], damaged))
    table = np.concatenate([share for share, _ in shares])
    table = table[table[:, 5] == 1]
    table = table[np.argsort(table[:, 4])]
    found, predicted, in_top5, order = table[:, [0, 1, 2, 4]].T.astype(np.int64)
    return Scores(found, predicted, in_top5, table[:, 3], order, [name for _, names in shares for name in names])
