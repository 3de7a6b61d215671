"""The key `task.class_weights`, which several tasks declare: its type, and its meaning as one number per class."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, TypeAdapter, ValidationError
from torch import Tensor

from ...models.errors import InputError, did_you_mean
from ..config import NonNegativeFloat, nfc_normalized
from .task import Setup

_NUMBERS = TypeAdapter(list[NonNegativeFloat])


def _parse(weights: Any) -> Any:
    """Returns the key's value with its numbers parsed. It has one message, where pydantic would have one per form."""
    if str(weights).lower() == "balanced":
        return "balanced"
    try:
        if not isinstance(weights, dict):
            return _NUMBERS.validate_python(weights)
        names = nfc_normalized([str(name) for name in weights])
        return dict(zip(names, _NUMBERS.validate_python(weights.values()), strict=True))
    except ValidationError:
        raise ValueError("should be balanced, or numbers from 0: one for each class, or some by name") from None


ClassWeights = Annotated[Literal["balanced"] | list[float] | dict[str, float] | None, BeforeValidator(_parse)]


def class_weight_tensor(
    given: ClassWeights, setup: Setup, balance: Callable[[np.ndarray], np.ndarray], num_outputs: int = 0
) -> Tensor | None:
    """Returns the weight of each class on the device, or None if none are given or nothing is trained.

    `balance` computes the `balanced` ones from the training labels. Outputs beyond the data's classes get 1.
    """
    names = setup.names
    if given is None or setup.training_labels is None:
        return None
    if isinstance(given, str):
        weights = balance(setup.training_labels()).tolist()
    elif isinstance(given, dict):
        unknown = given.keys() - names
        if unknown:
            name = min(unknown)
            raise InputError(f"task.class_weights names '{name}', which is no class. {did_you_mean(name, names)}")
        weights = [given.get(name, 1.0) for name in names]
    elif len(given) == len(names):
        weights = given
    else:
        raise InputError(f"task.class_weights has {len(given)} numbers, for {len(names)} classes")
    if not any(weights):
        raise InputError("task.class_weights are all 0")
    padding = [1.0] * (num_outputs - len(names))
    return torch.tensor(weights + padding, dtype=torch.float64, device=setup.grid.device)


def inverse_frequencies(counts: np.ndarray) -> np.ndarray:
    """Returns scikit-learn's `balanced` weights, which give each class that occurs the same total weight."""
    mean_count = counts.sum() / np.count_nonzero(counts)
    return np.where(counts > 0, mean_count / np.maximum(counts, 1), 1.0)
