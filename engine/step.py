"""The forward and backward passes of one step."""

import torch
import torch.nn.functional as F
from timm.loss import BinaryCrossEntropy
from torch import Tensor

from ..models import VisionTransformer2D
from ..models.parallel import Unit, weights_held
from .config.schema import TrainConfig
from .data.batches import SKIPPED, Batch


def accumulate_gradients(
    model: VisionTransformer2D, units: list[Unit], batch: Batch, train: TrainConfig, factor: float | Tensor
) -> Tensor:
    """Returns this row's term of the global batch's mean loss, and leaves the gradient of `factor` times that."""
    targets = _targets(batch, model.num_classes, train.label_smoothing)
    parts = zip(*(t.tensor_split(train.accumulation) for t in (batch.images, targets, batch.labels)), strict=True)
    total, first_sample = torch.zeros((), device=targets.device), batch.first_sample
    with weights_held(units):
        for number, (images, wanted, labels) in enumerate(parts, start=1):
            for unit in units:
                unit.set_last_micro_batch(number == train.accumulation)
            logits = model(images, step=batch.step, first_sample=first_sample).float()
            loss = (_losses(logits, wanted, train) * (labels != SKIPPED)).sum() / batch.global_size
            (loss * factor).backward()
            total, first_sample = total + loss.detach(), first_sample + len(images)
    return total


def _targets(batch: Batch, classes: int, smoothing: float) -> Tensor:
    targets = torch.full((len(batch.labels), classes), smoothing / classes, device=batch.labels.device)
    for labels, weight in ((batch.labels, batch.own_weight), (batch.partner_labels, 1 - batch.own_weight)):
        targets.scatter_add_(1, labels.clamp(min=0)[:, None], (1 - smoothing) * weight[:, None])
    return targets


def _losses(logits: Tensor, targets: Tensor, train: TrainConfig) -> Tensor:
    if train.loss == "bce":
        return BinaryCrossEntropy(0.0, train.bce_threshold, reduction="none")(logits, targets).mean(1)
    return F.cross_entropy(logits, targets, reduction="none")
