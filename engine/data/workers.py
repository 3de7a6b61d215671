"""The loader's processes."""

import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import joblib
from torch.utils.data import DataLoader, Dataset

from ...models.errors import InputError
from ...models.parallel.torch_internals import loader_timeout, loader_workers
from ..signals import STOP_SIGNALS, when_parent_dies

_MOST_BY_DEFAULT = 32  # each holds two batches in shared memory
_POLL_SECONDS = 0.5
_HURRIED_SECONDS = 10  # of the 30 that torchrun and SLURM allow after SIGTERM
_GAVE_NOTHING = re.compile(r"DataLoader (timed out|worker \(pid)|Pin memory thread exited")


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

    def __init__(self, dataset: Dataset[Any], count: int, pins: bool = False, patience: float = math.inf) -> None:
        """`patience` is how many seconds they may take for one item."""
        self._indices, self._patience = _Indices(), patience
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._indices,
            num_workers=count,
            collate_fn=_as_it_is,
            pin_memory=pins,
            timeout=patience if count and math.isfinite(patience) else 0,
            worker_init_fn=_leave_signals_to_the_trainer,
            multiprocessing_context="fork" if count else None,  # a user's Dataset need not be picklable
            persistent_workers=count > 0,
        )

    def fetch(self, indices: range, hurried: Callable[[], bool] = lambda: False) -> Generator[Any, None, None]:
        """Raises an `InputError` if a worker dies or is stuck. Once `hurried`, it waits only a little."""
        self._indices.wanted = indices
        if not self._loader.num_workers:
            yield from self._loader
            return
        with _plain_complaints():
            items = _started(self._loader)
        try:
            for _ in indices:
                yield self._next(items, hurried)
        finally:
            del items  # a traceback would keep the workers alive

    def _next(self, items: Iterator[Any], hurried: Callable[[], bool]) -> Any:
        asked, workers = time.monotonic(), loader_workers(items)
        while True:
            try:
                with loader_timeout(items, _POLL_SECONDS):
                    return next(items)
            except RuntimeError as error:
                if not _GAVE_NOTHING.match(str(error)):
                    raise
            waited, dead = time.monotonic() - asked, [worker for worker in workers if not worker.is_alive()]
            if dead or waited > self._patience or (hurried() and waited > _HURRIED_SECONDS):
                for worker in workers:
                    worker.kill()  # they ignore gentler means
                raise InputError(_death_of(dead[0]) if dead else _stuck_for(waited))


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    """Without torch's handler of a worker's death, which would raise in the middle of a step."""
    if threading.current_thread() is not threading.main_thread():
        return iter(loader)
    before = signal.getsignal(signal.SIGCHLD)
    try:
        return iter(loader)
    finally:
        signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)


@contextmanager
def _plain_complaints() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _GAVE_NOTHING.match(str(error)):
            raise InputError(f"a worker of the loader died or is stuck: {error}") from None
        raise


def _death_of(worker: BaseProcess) -> str:
    status = worker.exitcode or 0
    how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    return f"a worker of the loader (process {worker.pid}) {how}. If memory ran out, lower data.workers."


def _stuck_for(seconds: float) -> str:
    return f"the loader gave no batch for {seconds:.0f} s. Check the data's storage, or raise parallel.timeout."


class _Indices:
    wanted = range(0)

    def __iter__(self) -> Iterator[int]:
        return iter(self.wanted)


def _as_it_is(part: Any) -> Any:
    return part


def _leave_signals_to_the_trainer(worker: int) -> None:
    """The whole process group is signalled, and the trainer still needs its batch to finish the step and save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    when_parent_dies(signal.SIGKILL)
