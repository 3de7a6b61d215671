"""Mixup and CutMix between neighbours of the global batch."""

from dataclasses import dataclass

import torch
from timm.data import Mixup
from torch import Tensor

from ...models import InputError
from ...models.parallel import reseed_host
from ..config import AugmentConfig, Config
from ..data import Mix, Targets
from .protocol import Task


def mixing_for(task: Task, config: Config) -> Mix | None:
    if not config.augment.mixup and not config.augment.cutmix:
        return None
    if not task.mixes:
        raise InputError(
            "augment.mixup and augment.cutmix are for classification, multilabel and Tasks that set `mixes`. "
            "Set both to 0."
        )
    return _Mixing(config.augment, config.seed)


@dataclass(frozen=True)
class _Mixing:
    augment: AugmentConfig
    seed: int

    def __call__(self, step: int, inputs: Tensor, targets: Targets, valid: Tensor) -> Targets:
        """Mixes each whole pair. Every rank draws the same weight and box for a step."""
        partners, own_weight = torch.arange(len(inputs)), torch.ones(len(inputs), dtype=torch.float64)
        firsts = 2 * valid.view(-1, 2).all(1).nonzero()[:, 0]
        if len(firsts):
            rows = torch.cat([firsts, firsts.flip(0) + 1])  # timm pairs the two ends of its batch
            reseed_host(self.seed, "mix", step)
            augment = self.augment
            mixup = Mixup(augment.mixup, augment.cutmix, prob=augment.mix_prob, label_smoothing=0, num_classes=2)
            mixed, weights = mixup(inputs[rows].flatten(1, -3), (rows % 2).long())
            inputs[rows] = mixed.view(len(rows), *inputs.shape[1:])
            partners[rows], own_weight[rows] = rows.flip(0), weights[0, 0].item()
        of_partners = {f"partner_{name}": target[partners] for name, target in targets.items()}
        return targets | of_partners | {"own_weight": own_weight}
