"""A regression head learns standardised numbers. Outside the engine it gives them in their own units."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .contents import Weights


def gives_numbers(weights: Weights) -> bool:
    return weights.task is not None and weights.task["name"] == "regression" and "head.bias" in weights.tensors


def in_own_units(weights: Weights) -> Weights:
    if weights.task is None or not gives_numbers(weights) or weights.task.get("own_units"):
        return weights
    mean, deviation = _mean_and_deviation(weights.task["state"])
    return replace(_with_outputs(weights, deviation, mean), task=weights.task | {"own_units": True})


def standardised(weights: Weights, state: dict[str, Any]) -> Weights:
    """The opposite, for a task with this state."""
    if weights.task is None or not gives_numbers(weights) or not weights.task.get("own_units"):
        return weights
    mean, deviation = _mean_and_deviation(state)
    return _with_outputs(weights, 1 / deviation, -mean / deviation)


def _mean_and_deviation(state: dict[str, Any]) -> Tensor:
    return torch.tensor([state["mean"], state["deviation"]], dtype=torch.float64)


def _with_outputs(weights: Weights, times: Tensor, plus: Tensor) -> Weights:
    tensors = dict(weights.tensors)
    tensors["head.weight"] = tensors["head.weight"].then(lambda weight: weight * times[:, None])
    tensors["head.bias"] = tensors["head.bias"].then(lambda bias: bias * times + plus)
    return replace(weights, tensors=tensors)
