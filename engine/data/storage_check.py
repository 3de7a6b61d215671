"""Telling a damaged file from data that has gone away, such as a lost mount."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...models.errors import InputError
from ...models.parallel import host_generators_restored
from .decode.files import DamagedSample

_PARTS, _TRIES_A_PART = 3, 20


@dataclass(frozen=True)
class KnownGoodSamples:
    """A few samples from different parts of the data, which could be read when the run began."""

    read: Callable[[int], object]
    indices: list[int]

    @classmethod
    def among(cls, read: Callable[[int], object], size: int, required: bool) -> "KnownGoodSamples":
        indices, damage = [], None
        spread = np.unique(np.linspace(0, size - 1, min(size, _PARTS * _TRIES_A_PART)).astype(int))
        for part in np.array_split(spread, _PARTS):
            for index in part.tolist():
                if (damage := _damage(read, index)) is None:
                    indices.append(index)
                    break
        if required and not indices:
            raise InputError(f"none of {len(spread)} samples from all over the data can be read. {damage or ''}")
        return cls(read, indices)

    def require_present(self) -> None:
        for index in self.indices:
            if (damage := _damage(self.read, index)) and (damage := _damage(self.read, index)):
                raise InputError(f"the data has gone away or changed: {damage}, though it could be read at the start")


def _damage(read: Callable[[int], object], index: int) -> DamagedSample | None:
    try:
        with host_generators_restored():
            read(index)
    except DamagedSample as error:
        return error
    return None
