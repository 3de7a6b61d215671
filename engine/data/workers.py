"""The loader's processes."""

import os
import signal
from collections.abc import Iterator
from typing import Any

import joblib
from torch.utils.data import DataLoader, Dataset

_MOST_BY_DEFAULT = 32  # each holds two batches in shared memory


def cores_of_the_job() -> int:
    """On this node: within its affinity, its container's quota and what SLURM gave it."""
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(joblib.cpu_count(), int(given)) if given.isdecimal() else joblib.cpu_count()


def default_workers() -> int:
    """A rank's share of the cores, of which it keeps one for itself if it has more than two."""
    share = cores_of_the_job() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_MOST_BY_DEFAULT, share - 1 if share > 2 else share)


class Workers:
    """They give `dataset[index]` in order, and last as long as this object. With none, this process does the work."""

    def __init__(self, dataset: Dataset[Any], count: int, pins: bool = False) -> None:
        self._indices = _Indices()
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._indices,
            num_workers=count,
            collate_fn=_as_it_is,
            pin_memory=pins,
            worker_init_fn=_leave_signals_to_the_trainer,
            multiprocessing_context="fork" if count else None,  # a user's Dataset need not be picklable
            persistent_workers=count > 0,
        )

    def fetch(self, indices: range) -> Iterator[Any]:
        self._indices.wanted = indices
        return iter(self._loader)


class _Indices:
    wanted = range(0)

    def __iter__(self) -> Iterator[int]:
        return iter(self.wanted)


def _as_it_is(part: Any) -> Any:
    return part


def _leave_signals_to_the_trainer(worker: int) -> None:
    """The whole process group is signalled, and the trainer still needs its batch to finish the step and save."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
