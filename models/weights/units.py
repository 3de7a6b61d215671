"""A regression head learns standardised numbers. Outside the engine it should give them in their own units."""

from dataclasses import replace

import torch
from torch import Tensor

from .contents import Weights


def in_own_units(weights: Weights) -> Weights:
    if weights.task is None or weights.task["name"] != "regression":
        return weights
    state = weights.task["state"]
    mean, deviation = (torch.tensor(state[name], dtype=torch.float64) for name in ("mean", "deviation"))

    def scaled_weight(weight: Tensor) -> Tensor:
        return (weight * deviation[:, None]).to(torch.promote_types(weight.dtype, torch.float32))

    def scaled_bias(bias: Tensor) -> Tensor:
        return (bias * deviation + mean).to(torch.promote_types(bias.dtype, torch.float32))

    tensors = dict(weights.tensors)
    tensors["head.weight"] = tensors["head.weight"].then(scaled_weight)
    tensors["head.bias"] = tensors["head.bias"].then(scaled_bias)
    state = state | {"mean": [0.0] * len(mean), "deviation": [1.0] * len(mean)}
    return replace(weights, tensors=tensors, task=weights.task | {"state": state})
