"""The weights' moving average: `train.ema_decay`'s, or a Task's teacher.

It is kept as shards of the trained parameters alone, and changes places with them to run. So it shares all frozen ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ...models.parallel import Slot, local
from ...models.parallel.torch_internals import lerp_each_, swap_each_
from ..config import Config
from ..tasks import Task


class MovingAverage:
    """The average of these `slots`, with a `decay` for each step. Without slots it does nothing, and is false."""

    def __init__(self, slots: list[Slot], decay: Callable[[int], float], is_teacher: bool, offloads: bool) -> None:
        self.is_teacher = is_teacher
        self._slots = slots
        self._decay = decay
        self._offloads = offloads
        self.by_name = {slot.name: slot.parameter.detach().clone() for slot in slots}
        self._shards = [local(average) for average in self.by_name.values()]

    @classmethod
    def of(cls, trained: list[Slot], config: Config, task: Task) -> "MovingAverage":
        offloads = config.parallel.offload
        if type(task).has_teacher:
            return cls(trained, task.teacher_momentum, True, offloads)
        decay = config.train.ema_decay
        return cls([] if decay is None else trained, partial(_warmed_up, decay or 0.0), False, offloads)

    def __bool__(self) -> bool:
        return bool(self._slots)

    @torch.no_grad()
    def restart(self) -> None:
        """Starts again from the present weights."""
        for average, weight in zip(self._shards, self._weight_shards(), strict=True):
            average.copy_(weight)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self:
            lerp_each_(self._shards, self._weight_shards(), 1 - self._decay(step))

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        """Gives the model the averaged weights, for the length of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def tensors(self) -> dict[str, Tensor]:
        """Returns live tensors by their keys in a checkpoint. A teacher is stored as the model, for all readers."""
        if not self.is_teacher:
            return {f"ema.{name}": average for name, average in self.by_name.items()}
        students = {f"student.{slot.name}": slot.parameter.detach() for slot in self._slots}
        return students | {f"model.{name}": average for name, average in self.by_name.items()}

    @torch.no_grad()
    def finish_restore(self, absent: set[str]) -> None:
        """Where a checkpoint had only one of a weight and its average, makes the other a copy."""
        for slot in self._slots:
            if f"ema.{slot.name}" in absent:
                self.by_name[slot.name].copy_(slot.parameter)
            elif f"student.{slot.name}" in absent:
                slot.parameter.copy_(self.by_name[slot.name])

    @torch.no_grad()
    def _swap(self) -> None:
        if not self:
            return
        if self._offloads and self._slots[0].grid.device.type == "cuda":
            torch.cuda.synchronize()  # the GPU may not have fetched the weights that the host is about to overwrite
        swap_each_(self._shards, self._weight_shards())

    def _weight_shards(self) -> list[Tensor]:
        return [local(slot.parameter) for slot in self._slots]


def _warmed_up(decay: float, step: int) -> float:
    return min(decay, step / (9 + step))  # early weights fade fast, however slow the decay
