"""Optimizers that work on this rank's shards as plain tensors. DTensor's dispatch would cost the host far more.

To add one, subclass `ShardOptimizer`, list it in `OPTIMIZERS`, and add its name to `OptimizerConfig.name`.
"""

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
    """The base of all optimizers. A subclass defines `init_state` and `update_group`.

    The state exists before the first step, so that a checkpoint can be read into it.
    """

    takes_momentum = False  # whether optimizer.momentum and optimizer.nesterov have an effect

    def __init__(self, groups: list[Group], slots: Sequence[Slot], config: OptimizerConfig) -> None:
        super().__init__(groups, {"lr": config.lr, "weight_decay": 0.0})
        self.config = config
        self._slots: dict[Tensor, Slot] = {slot.parameter: slot for slot in slots}
        for parameter in self._slots:
            self.state[parameter] = self.init_state(local(parameter))

    def update(self, found_inf: Tensor | None) -> None:
        """Takes a step on the parameters that have a gradient.

        `found_inf` is None outside fp16. In fp16 it is a scalar on the shards' device: 1 after an overflow, and then
        nothing may change. The host must not read it, since that would wait for the device.
        """
        for group in self.param_groups:
            parameters = _with_grad(group)
            if parameters:
                self.update_group(group, parameters, found_inf)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the live state by `PARAMETER.KEY`. All but scalars are sharded like their parameters."""
        return {
            f"{slot.name}.{key}": placed_like(parameter, value) if value.ndim else value
            for parameter, slot in self._slots.items()
            for key, value in self.state[parameter].items()
        }

    def init_state(self, shard: Tensor) -> dict[str, Tensor]:
        """Returns a parameter's state, all zeros. Each tensor is a scalar, or has the shard's shape."""
        raise NotImplementedError

    def update_group(self, group: Group, parameters: list[Tensor], found_inf: Tensor | None) -> None:
        """Updates the shards of `parameters` in place, with the group's `lr` and `weight_decay`."""
        raise NotImplementedError


class Sgd(ShardOptimizer):
    """torch's fused SGD."""

    takes_momentum = True

    def init_state(self, shard: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(shard)} if self.config.momentum else {}

    def update_group(self, group: Group, parameters: list[Tensor], found_inf: Tensor | None) -> None:
        sgd(
            _shards(parameters),
            _gradients(parameters),
            [self.state[parameter].get("momentum_buffer") for parameter in parameters],
            fused=True,
            found_inf=found_inf,
            weight_decay=group["weight_decay"],
            momentum=self.config.momentum,
            lr=group["lr"],
            dampening=0.0,
            nesterov=self.config.nesterov,
            maximize=False,
        )


class Adam(ShardOptimizer):
    """torch's fused Adam, whose weight decay is added to the gradient."""

    decoupled_weight_decay = False

    def init_state(self, shard: Tensor) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device=shard.device)
        return {"step": step, "exp_avg": torch.zeros_like(shard), "exp_avg_sq": torch.zeros_like(shard)}

    def update_group(self, group: Group, parameters: list[Tensor], found_inf: Tensor | None) -> None:
        self._adam_step(_shards(parameters), parameters, group["lr"], group["weight_decay"], found_inf)

    def _adam_step(
        self, targets: list[Tensor], parameters: list[Tensor], lr: float, weight_decay: float, found_inf: Tensor | None
    ) -> None:
        """Advances the parameters' moments, and moves `targets` by `lr` against Adam's direction."""
        states = [self.state[parameter] for parameter in parameters]
        adam(
            targets,
            _gradients(parameters),
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=found_inf,
            decoupled_weight_decay=self.decoupled_weight_decay,
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self.config.eps,
            maximize=False,
        )


class AdamW(Adam):
    """torch's fused AdamW."""

    decoupled_weight_decay = True


class Lamb(Adam):
    """timm's LAMB without its own clipping, in one all-reduce. Parameters that do not decay take Adam's step."""

    def update(self, found_inf: Tensor | None) -> None:
        parameters: list[Tensor] = []
        directions: list[Tensor] = []
        learning_rates: list[float] = []
        group_sizes: list[int] = []
        for group in self.param_groups:
            with_grad = _with_grad(group)
            if not with_grad:
                continue
            if not group["weight_decay"]:
                self.update_group(group, with_grad, found_inf)
                continue
            # A step with a rate of -1 turns decay * weight into decay * weight + Adam's direction, in one fused kernel.
            group_directions = list(multiply_each(_shards(with_grad), group["weight_decay"]))
            self._adam_step(group_directions, with_grad, -1.0, 0.0, found_inf)
            parameters += with_grad
            directions += group_directions
            learning_rates.append(group["lr"])
            group_sizes.append(len(with_grad))
        if not parameters:
            return

        ratios = self._trust_ratios(parameters, directions).to(directions[0])
        if found_inf is not None:
            ratios = ratios * (1 - found_inf)
        factors = torch.cat([part * -lr for part, lr in zip(ratios.split(group_sizes), learning_rates, strict=True)])
        multiply_each_(directions, factors.unbind())
        add_each_(_shards(parameters), directions)

    def _trust_ratios(self, parameters: list[Tensor], directions: list[Tensor]) -> Tensor:
        """Returns each parameter's norm over its direction's, both across all ranks, or 1 if either is 0."""
        squares = own_squares(_shards(parameters) + directions).view(2, len(parameters))
        # An element that several ranks hold counts equally often in both norms, so that cancels.
        weight_norms, direction_norms = sum_over_ranks(self._slots[parameters[0]].grid, squares).sqrt()
        return torch.where((weight_norms > 0) & (direction_norms > 0), weight_norms / direction_norms, 1.0)


OPTIMIZERS: dict[str, type[ShardOptimizer]] = {
    "sgd": Sgd,
    "adam": Adam,
    "adamw": AdamW,
    "lamb": Lamb,
}


def _with_grad(group: Group) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _shards(parameters: list[Tensor]) -> list[Tensor]:
    return [local(parameter) for parameter in parameters]


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
