"""Re-reads a few samples that loaded at start-up, to tell one damaged file from a lost mount."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...models.errors import InputError
from ...models.parallel import host_generators_restored
from .decode.files import DamagedSample

_PARTS = 3
_TRIES_PER_PART = 20


@dataclass(frozen=True)
class KnownGoodSamples:
    """A few samples from different parts of the data, which could be read when the run began."""

    read: Callable[[int], object]
    indices: list[int]

    @classmethod
    def among(cls, read: Callable[[int], object], size: int, required: bool) -> "KnownGoodSamples":
        """Finds one readable sample in each part of the data. If there is none and one is `required`, raises."""
        indices = []
        error = None
        candidates = np.unique(np.linspace(0, size - 1, min(size, _PARTS * _TRIES_PER_PART)).astype(int))
        for part in np.array_split(candidates, _PARTS):
            for index in part.tolist():
                error = _read_error(read, index)
                if error is None:
                    indices.append(index)
                    break
        if required and not indices:
            raise InputError(f"none of {len(candidates)} samples from all over the data can be read. {error or ''}")
        return cls(read, indices)

    def require_present(self) -> None:
        """Raises an `InputError` if one of the samples fails to be read twice in a row."""
        for index in self.indices:
            if _read_error(self.read, index) is None:
                continue
            error = _read_error(self.read, index)
            if error is not None:
                raise InputError(f"the data has gone away or changed: {error}, though it could be read at the start")


def _read_error(read: Callable[[int], object], index: int) -> DamagedSample | None:
    """Reads a sample and returns its error, if any. Leaves the random generators as they were."""
    try:
        with host_generators_restored():
            read(index)
    except DamagedSample as error:
        return error
    return None
