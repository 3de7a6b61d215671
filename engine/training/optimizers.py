"""Optimizers that work on this rank's shards as plain tensors. DTensor's dispatch would cost the host far more."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ...models.parallel import Slot, local, own_squares, sum_over_ranks
from ...models.parallel.torch_internals import add_each_, multiply_each, multiply_each_, placed_like
from ..config import OptimizerConfig

Group = dict[str, Any]


class ShardOptimizer(torch.optim.Optimizer):
    """Its state exists from the start, so that a checkpoint can be read into it."""

    def __init__(self, groups: list[Group], slots: Sequence[Slot], config: OptimizerConfig) -> None:
        super().__init__(groups, {"lr": config.lr, "weight_decay": 0.0})
        self.config = config
        self._slots: dict[Tensor, Slot] = {slot.parameter: slot for slot in slots}
        for parameter in self._slots:
            self.state[parameter] = self._new_state(local(parameter))

    def update(self, overflow: Tensor | None) -> None:
        """Changes nothing if `overflow`, a number on the shards' device, is 1. The host never reads it."""
        for group in self.param_groups:
            if parameters := _reached(group):
                self._update_group(group, parameters, overflow)

    def tensors(self) -> dict[str, Tensor]:
        """The live state by `parameter's name.key`, split like the parameters."""
        return {
            f"{slot.name}.{key}": placed_like(parameter, value) if value.ndim else value
            for parameter, slot in self._slots.items()
            for key, value in self.state[parameter].items()
        }

    def _new_state(self, shard: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _update_group(self, group: Group, parameters: list[Tensor], overflow: Tensor | None) -> None:
        raise NotImplementedError


class Sgd(ShardOptimizer):
    def _new_state(self, shard: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(shard)} if self.config.momentum else {}

    def _update_group(self, group: Group, parameters: list[Tensor], overflow: Tensor | None) -> None:
        sgd(
            _shards(parameters),
            _gradients(parameters),
            [self.state[parameter].get("momentum_buffer") for parameter in parameters],
            fused=True,
            found_inf=overflow,
            weight_decay=group["weight_decay"],
            momentum=self.config.momentum,
            lr=group["lr"],
            dampening=0.0,
            nesterov=self.config.nesterov,
            maximize=False,
        )


class Adam(ShardOptimizer):
    """Adam and AdamW."""

    def _new_state(self, shard: Tensor) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device=shard.device)
        return {"step": step, "exp_avg": torch.zeros_like(shard), "exp_avg_sq": torch.zeros_like(shard)}

    def _update_group(self, group: Group, parameters: list[Tensor], overflow: Tensor | None) -> None:
        self._descend(_shards(parameters), parameters, group["lr"], group["weight_decay"], overflow)

    def _descend(
        self, targets: list[Tensor], parameters: list[Tensor], rate: float, decay: float, overflow: Tensor | None
    ) -> None:
        """Advances the parameters' moments, and moves `targets` by `rate` against Adam's direction."""
        states = [self.state[parameter] for parameter in parameters]
        adam(
            targets,
            _gradients(parameters),
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=overflow,
            decoupled_weight_decay=self.config.name == "adamw",
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=rate,
            weight_decay=decay,
            eps=self.config.eps,
            maximize=False,
        )


class Lamb(Adam):
    """timm's LAMB without its own clipping, in one collective. Parameters that do not decay take Adam's step."""

    def update(self, overflow: Tensor | None) -> None:
        parameters: list[Tensor] = []
        directions: list[Tensor] = []
        rates: list[tuple[float, int]] = []
        for group in self.param_groups:
            reached = _reached(group)
            if reached and not group["weight_decay"]:
                self._update_group(group, reached, overflow)
            elif reached:
                # A step of rate -1 from the decay leaves decay + Adam's direction, in one fused kernel.
                decayed = list(multiply_each(_shards(reached), group["weight_decay"]))
                self._descend(decayed, reached, -1.0, 0.0, overflow)
                parameters, directions = parameters + reached, directions + decayed
                rates.append((group["lr"], len(reached)))
        if parameters:
            trust = self._trust(parameters, directions).to(directions[0])
            if overflow is not None:
                trust = trust * (1 - overflow)
            of_groups = trust.split([count for _, count in rates])
            factors = torch.cat([ratios * -rate for ratios, (rate, _) in zip(of_groups, rates, strict=True)])
            multiply_each_(directions, factors.unbind())
            add_each_(_shards(parameters), directions)

    def _trust(self, parameters: list[Tensor], directions: list[Tensor]) -> Tensor:
        """For each parameter, its whole norm over its direction's, or 1 if either is 0."""
        squares = own_squares(_shards(parameters) + directions).view(2, len(parameters))
        # Copies of an element count alike in both norms, so they cancel.
        weight_norms, direction_norms = sum_over_ranks(self._slots[parameters[0]].grid, squares).sqrt()
        return torch.where((weight_norms > 0) & (direction_norms > 0), weight_norms / direction_norms, 1.0)


OPTIMIZERS: dict[str, type[ShardOptimizer]] = {"sgd": Sgd, "adam": Adam, "adamw": Adam, "lamb": Lamb}


def _reached(group: Group) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _shards(parameters: list[Tensor]) -> list[Tensor]:
    return [local(parameter) for parameter in parameters]


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
