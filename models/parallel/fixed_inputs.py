"""Getting what the host draws or computes for a step to the device, also for a step that a CUDA graph replays."""

import math
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

Draw = Callable[[int], np.ndarray]  # from the step's number. The shape is the same for all steps


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copies `values` to `device`. Only a copy from pinned memory is sure not to wait for a GPU's queued work."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


class FixedInputs:
    """Masks and rates at fixed addresses, since a replay runs no host code. They are all float64, to take one copy.

    A first, ordinary pass through `step` shows which there are. `allocate` then gives them their buffer.
    """

    def __init__(self, device: torch.device, step: int) -> None:
        self._device = device
        self._first_step = step
        self._draws: dict[Hashable, Draw] = {}
        self._tensors: dict[Hashable, Tensor] = {}
        self._buffer: Tensor | None = None

    def get(self, name: Hashable, draw: Draw) -> Tensor:
        """Returns the tensor that holds the result of `draw` for whichever step runs."""
        if self._buffer is None and name not in self._draws:
            self._draws[name] = draw
            self._tensors[name] = to_device(torch.from_numpy(draw(self._first_step)).double(), self._device)
        return self._tensors[name]

    def allocate(self) -> None:
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        lengths = [math.prod(shape) for shape in shapes.values()]
        self._buffer = torch.empty(sum(lengths), dtype=torch.float64, device=self._device)
        for (name, shape), part in zip(shapes.items(), self._buffer.split(lengths), strict=True):
            self._tensors[name] = part.view(shape)

    def fill(self, step: int) -> None:
        """Draws everything for this step, and starts its copy to the device."""
        assert self._buffer is not None
        values = np.concatenate([draw(step).ravel() for draw in self._draws.values()], dtype=np.float64)
        self._buffer.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)
