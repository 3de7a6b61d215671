"""What all optimizers share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....models.parallel import Slot, local
from ....models.parallel.torch_internals import placed_like
from ...config import OptimizerConfig

Group = dict[str, Any]


class ShardOptimizer(torch.optim.Optimizer):
    """The base of all optimizers. A subclass defines `init_state` and `update_group`.

    The state exists before the first step, so that a checkpoint can be read into it.
    """

    takes_momentum = False  # whether optimizer.momentum and optimizer.nesterov have an effect

    def __init__(self, groups: list[Group], slots: Sequence[Slot], config: OptimizerConfig) -> None:
        super().__init__(groups, {"lr": config.lr, "weight_decay": 0.0})
        self.config = config
        self.slots: dict[Tensor, Slot] = {slot.parameter: slot for slot in slots}
        for parameter, slot in self.slots.items():
            self.state[parameter] = self.init_slot_state(slot)

    def update(self, groups: list[Group], found_inf: Tensor | None) -> None:
        """Takes a step on the parameters that have a gradient.

        `groups` are the `param_groups`. Within a CUDA graph, their `lr` is a scalar on the device.
        `found_inf` is None outside fp16. In fp16 it is a scalar on the shards' device: 1 after an overflow, and then
        nothing may change. The host must not read it, since that would wait for the device.
        """
        for group in groups:
            parameters = with_grad(group)
            if parameters:
                self.update_group(group, parameters, found_inf)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the live state by `PARAMETER.KEY`. All but scalars are sharded like their parameters."""
        return {
            f"{slot.name}.{key}": placed_like(parameter, value) if value.ndim else value
            for parameter, slot in self.slots.items()
            for key, value in self.state[parameter].items()
        }

    def init_slot_state(self, slot: Slot) -> dict[str, Tensor]:
        """Calls `init_state`. Override this one if the state depends on the whole parameter's shape."""
        return self.init_state(local(slot.parameter))

    def init_state(self, shard: Tensor) -> dict[str, Tensor]:
        """Returns a parameter's state, all zeros. Each tensor is a scalar, or has the shard's shape."""
        raise NotImplementedError

    def update_group(self, group: Group, parameters: list[Tensor], found_inf: Tensor | None) -> None:
        """Updates the shards of `parameters` in place, with the group's `lr` and `weight_decay`."""
        raise NotImplementedError


def with_grad(group: Group) -> list[Tensor]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def shards_of(parameters: list[Tensor]) -> list[Tensor]:
    return [local(parameter) for parameter in parameters]


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
