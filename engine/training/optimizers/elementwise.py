"""SGD, Adam and AdamW, by torch's fused kernels. They treat each element by itself, and so need no communication."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from .base import Group, ShardOptimizer, gradients_of, shards_of


class Sgd(ShardOptimizer):
    """torch's fused SGD."""

    takes_momentum = True

    def init_state(self, shard: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(shard)} if self.config.momentum else {}

    def update_group(self, group: Group, parameters: list[Tensor], found_inf: Tensor | None) -> None:
        sgd_step(
            shards_of(parameters),
            gradients_of(parameters),
            group["lr"],
            found_inf,
            weight_decay=group["weight_decay"],
            buffers=[self.state[parameter].get("momentum_buffer") for parameter in parameters],
            momentum=self.config.momentum,
            nesterov=self.config.nesterov,
        )


class Adam(ShardOptimizer):
    """torch's fused Adam, whose weight decay is added to the gradient."""

    decoupled_weight_decay = False

    def init_state(self, shard: Tensor) -> dict[str, Tensor]:
        return adam_state(shard)

    def update_group(self, group: Group, parameters: list[Tensor], found_inf: Tensor | None) -> None:
        shards = shards_of(parameters)
        adam_step(self, shards, parameters, group["lr"], group["weight_decay"], found_inf, self.decoupled_weight_decay)


class AdamW(Adam):
    """torch's fused AdamW."""

    decoupled_weight_decay = True


def sgd_step(
    targets: list[Tensor],
    gradients: list[Tensor],
    lr: Any,
    found_inf: Tensor | None,
    *,
    weight_decay: float = 0.0,
    buffers: Sequence[Tensor | None] = (),
    momentum: float = 0.0,
    nesterov: bool = False,
) -> None:
    """Advances the momentum `buffers`, if there is a momentum, and moves `targets` by `lr` against SGD's direction."""
    sgd(
        targets,
        gradients,
        list(buffers) if momentum else [None] * len(targets),
        fused=True,
        found_inf=found_inf,
        weight_decay=weight_decay,
        momentum=momentum,
        lr=lr,
        dampening=0.0,
        nesterov=nesterov,
        maximize=False,
    )


def adam_state(shard: Tensor) -> dict[str, Tensor]:
    step = torch.zeros((), dtype=torch.float32, device=shard.device)
    return {"step": step, "exp_avg": torch.zeros_like(shard), "exp_avg_sq": torch.zeros_like(shard)}


def adam_step(
    optimizer: ShardOptimizer,
    targets: list[Tensor],
    parameters: list[Tensor],
    lr: float | Tensor,
    weight_decay: float,
    found_inf: Tensor | None,
    decoupled_weight_decay: bool = True,
) -> None:
    """Advances the parameters' moments, and moves `targets` by `lr` against Adam's direction."""
    states = [optimizer.state[parameter] for parameter in parameters]
    adam(
        targets,
        gradients_of(parameters),
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
        fused=True,
        found_inf=found_inf,
        decoupled_weight_decay=decoupled_weight_decay,
        amsgrad=False,
        beta1=optimizer.config.betas[0],
        beta2=optimizer.config.betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=optimizer.config.eps,
        maximize=False,
    )
