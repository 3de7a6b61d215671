"""`task.class_weights` as one number for each class."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...models.errors import InputError, did_you_mean
from .task import Setup


def class_weights(setup: Setup, balanced: Callable[[np.ndarray], np.ndarray], outputs: int = 0) -> Tensor | None:
    """`balanced` makes them from the training labels. A model's further `outputs` get a weight of 1."""
    given, names = setup.config.task.class_weights, setup.names
    if given is None or setup.training_labels is None:
        return None
    if isinstance(given, str):
        weights = balanced(setup.training_labels()).tolist()
    elif isinstance(given, dict):
        if unknown := given.keys() - names:
            name = min(unknown)
            raise InputError(f"task.class_weights names '{name}', which is no class. {did_you_mean(name, names)}")
        weights = [given.get(name, 1.0) for name in names]
    elif len(given) == len(names):
        weights = given
    else:
        raise InputError(f"task.class_weights has {len(given)} numbers, for {len(names)} classes")
    if not any(weights):
        raise InputError("task.class_weights are all 0")
    return torch.tensor(weights + [1.0] * (outputs - len(names)), dtype=torch.float64, device=setup.grid.device)


def inverse_shares(counts: np.ndarray) -> np.ndarray:
    """scikit-learn's `balanced`: each class that occurs gets the same total weight."""
    return np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), 1.0)
