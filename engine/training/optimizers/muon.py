"""Muon (Jordan et al., 2024) on a grid: each matrix's momentum is orthogonalised whole, on one rank."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from timm.optim.muon import get_lr_scale, zeropower_via_newtonschulz
from torch import Tensor

from ....models.parallel import Layout, Slot, WholeTensors, fsdp_group_of, local
from ...config import OptimizerConfig
from .base import Group, ShardOptimizer, gradients_of, shards_of, with_grad
from .elementwise import adam_state, adam_step, sgd_step

# The coefficients of five Newton-Schulz iterations, and the limits of what counts as a matrix, are timm's defaults.
_COEFFICIENTS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
_SHORTEST_SIDE = 4
_LARGEST_ASPECT_RATIO = 128


class Muon(ShardOptimizer):
    """timm's Muon for matrices, and AdamW for the rest. An update has AdamW's size, so both take the same rate."""

    takes_momentum = True

    def __init__(self, groups: list[Group], slots: Sequence[Slot], config: OptimizerConfig) -> None:
        super().__init__(groups, slots, config)
        self._matrices = {slot.parameter: slot for slot in slots if is_matrix(slot.layout)}
        self._grid = slots[0].grid
        fsdp_group = fsdp_group_of(slots[0].owner)
        assert fsdp_group is not None
        # fp16 has too small a range for a momentum that is not normalised yet.
        self._in_bf16 = fsdp_group.options.precision == "bf16"
        # The owners are chosen again only if other matrices have gradients.
        self._whole_tensors = lru_cache(maxsize=1)(partial(WholeTensors, self._grid, cost=newton_schulz_flops))

    def init_slot_state(self, slot: Slot) -> dict[str, Tensor]:
        shard = local(slot.parameter)
        return {"momentum_buffer": torch.zeros_like(shard)} if is_matrix(slot.layout) else adam_state(shard)

    def update(self, groups: list[Group], found_inf: Tensor | None) -> None:
        directions = self._directions(found_inf)
        for group in groups:
            parameters = with_grad(group)
            matrices = [parameter for parameter in parameters if parameter in directions]
            others = [parameter for parameter in parameters if parameter not in directions]
            if matrices:  # without momentum, SGD's weight decay is the decoupled one
                own = [directions[parameter] for parameter in matrices]
                sgd_step(shards_of(matrices), own, group["lr"], found_inf, weight_decay=group["weight_decay"])
            if others:
                adam_step(self, shards_of(others), others, group["lr"], group["weight_decay"], found_inf)

    def _directions(self, found_inf: Tensor | None) -> dict[Tensor, Tensor]:
        """Advances the momentum of each matrix that has a gradient, and returns this rank's shard of its update."""
        slots = tuple(slot for parameter, slot in self._matrices.items() if parameter.grad is not None)
        if not slots:
            return {}
        whole = self._whole_tensors(slots)
        parameters: list[Tensor] = [slot.parameter for slot in whole.slots]
        flat = local(parameters[0]).new_zeros(whole.length)
        directions = whole.shards_in(flat)
        # SGD sums the gradients where timm averages them. So this rate turns the zeros into timm's momentum.
        sgd_step(
            directions,
            gradients_of(parameters),
            self.config.momentum - 1,
            found_inf,
            buffers=[self.state[parameter]["momentum_buffer"] for parameter in parameters],
            momentum=self.config.momentum,
            nesterov=self.config.nesterov,
        )
        sent = flat.to(self._grid.device, torch.bfloat16 if self._in_bf16 else flat.dtype)
        flat.copy_(whole.map(sent, _orthogonalised))
        return dict(zip(parameters, directions, strict=True))


def is_matrix(layout: Layout) -> bool:
    """Returns whether Muon takes this parameter. As in timm, tokens, positions and very thin matrices are not."""
    if len(layout.shape) < 2 or layout.shape[1] == 1:
        return False
    short, long = sorted(_sides(layout))
    return short >= _SHORTEST_SIDE and long <= _LARGEST_ASPECT_RATIO * short


def newton_schulz_flops(layout: Layout) -> int:
    """Returns the operations of orthogonalising a parameter."""
    short, long = sorted(_sides(layout))
    return layout.matrices * len(_COEFFICIENTS) * 2 * short**2 * (2 * long + short)


def _sides(layout: Layout) -> tuple[int, int]:
    """Returns the outputs and inputs of one of the parameter's matrices. A convolution's kernel counts as inputs."""
    return layout.shape[0] // layout.matrices, math.prod(layout.shape[1:])


def _orthogonalised(layout: Layout, stack: Tensor) -> Tensor:
    matrices = stack.view(-1, *_sides(layout))
    result: Tensor = zeropower_via_newtonschulz(matrices, len(_COEFFICIENTS), _COEFFICIENTS, dtype=stack.dtype)
    return result.mul_(get_lr_scale(result.shape)).reshape(stack.shape)
