"""LAMB (You et al., 2019), which needs the norms of whole parameters."""

import torch
from torch import Tensor

from ....models.parallel import own_squares, sum_over_ranks
from ....models.parallel.torch_internals import add_each_, multiply_each, multiply_each_
from .base import Group, shards_of, with_grad
from .elementwise import Adam, adam_step


class Lamb(Adam):
    """timm's LAMB without its own clipping, in one all-reduce. Parameters that do not decay take Adam's step."""

    def update(self, groups: list[Group], found_inf: Tensor | None) -> None:
        parameters: list[Tensor] = []
        directions: list[Tensor] = []
        learning_rates: list[float | Tensor] = []
        group_sizes: list[int] = []
        for group in groups:
            trained = with_grad(group)
            if not trained:
                continue
            if not group["weight_decay"]:
                self.update_group(group, trained, found_inf)
                continue
            # A step with a rate of -1 turns decay * weight into decay * weight + Adam's direction, in one fused kernel.
            group_directions = list(multiply_each(shards_of(trained), group["weight_decay"]))
            adam_step(self, group_directions, trained, -1.0, 0.0, found_inf)
            parameters += trained
            directions += group_directions
            learning_rates.append(group["lr"])
            group_sizes.append(len(trained))
        if not parameters:
            return

        ratios = self._trust_ratios(parameters, directions).to(directions[0])
        if found_inf is not None:
            ratios = ratios * (1 - found_inf)
        factors = torch.cat([part * -lr for part, lr in zip(ratios.split(group_sizes), learning_rates, strict=True)])
        multiply_each_(directions, factors.unbind())
        add_each_(shards_of(parameters), directions)

    def _trust_ratios(self, parameters: list[Tensor], directions: list[Tensor]) -> Tensor:
        """Returns each parameter's norm over its direction's, both across all ranks, or 1 if either is 0."""
        squares = own_squares(shards_of(parameters) + directions).view(2, len(parameters))
        # An element that several ranks hold counts equally often in both norms, so that cancels.
        weight_norms, direction_norms = sum_over_ranks(self.slots[parameters[0]].grid, squares).sqrt()
        return torch.where((weight_norms > 0) & (direction_norms > 0), weight_norms / direction_norms, 1.0)
