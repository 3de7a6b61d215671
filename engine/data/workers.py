"""The loader's processes."""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader, Dataset

from ...models.errors import InputError
from ...models.parallel.torch_internals import loader_timeout, loader_workers
from ..launch import STOP_SIGNALS, when_parent_dies

_MOST_BY_DEFAULT = 32
_ITEMS_PER_WORKER = 2  # that a DataLoader keeps under way
_BYTES_UNDER_WAY = 2**30  # for all of a loader's workers. They are held in shared memory, and then pinned.


POLL_SECONDS = 0.2
_HURRIED_SECONDS = 10  # of the 30 that torchrun and SLURM allow after SIGTERM


class WorkerGuard:
    """A thread that kills stuck workers. A loader's own timeout does not cover the hand-over of a tensor."""

    def __init__(self, processes: list[BaseProcess], patience: float, hurried: Callable[[], bool]) -> None:
        self._processes, self._patience, self._hurried = processes, patience, hurried
        self._asked: float | None = None
        self._stuck_for: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="loader guard", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._asked = time.monotonic()
        try:
            yield
        except Exception:
            if self._stuck_for is not None:
                advice = "Check the data's storage, or raise parallel.timeout."
                raise InputError(f"the loader gave no batch for {self._stuck_for:.0f} s. {advice}") from None
            time.sleep(POLL_SECONDS)  # a dying worker closes its sockets before it is gone
            if dead := [process for process in self._processes if not process.is_alive()]:
                raise InputError(_death_of(dead[0])) from None
            raise
        finally:
            self._asked = None

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            waited = 0 if (asked := self._asked) is None else time.monotonic() - asked
            if waited > self._patience or (self._hurried() and waited > _HURRIED_SECONDS):
                self._stuck_for = waited
                for process in self._processes:
                    process.kill()  # they ignore gentler means
                return


def _death_of(worker: BaseProcess) -> str:
    status = worker.exitcode or 0
    how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    return f"a worker of the loader (process {worker.pid}) {how}. If memory ran out, lower data.workers."


def default_workers(cores: int, sample_bytes: int) -> int:
    """Returns one for each of a rank's cores, less one for the rank itself from three up. Huge samples get fewer."""
    affordable = max(1, _BYTES_UNDER_WAY // (_ITEMS_PER_WORKER * sample_bytes))
    return min(_MOST_BY_DEFAULT, affordable, cores - 1 if cores > 2 else cores)


def samples_per_item(workers: int, sample_bytes: int) -> int:
    """Returns how many samples a worker may deliver at once, so that the bytes under way stay within their limit."""
    return max(1, _BYTES_UNDER_WAY // (_ITEMS_PER_WORKER * max(1, workers) * sample_bytes))


class Workers:
    """They give `dataset[index]` in order, and last until they are closed. With none, this process does the work."""

    def __init__(
        self,
        dataset: Dataset[Any],
        count: int,
        pins: bool = False,
        patience: float = math.inf,
        hurried: Callable[[], bool] = lambda: False,
    ) -> None:
        """`patience` is how many seconds they may take for one item. Once `hurried`, they get only a few."""
        self._indices, self._patience, self._hurried = _Indices(), patience, hurried
        self._processes: list[BaseProcess] = []
        self._loader: DataLoader[Any] | None = DataLoader(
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

    def fetch(self, indices: range) -> Generator[Any, None, None]:
        """Raises an `InputError` if a worker dies or is stuck."""
        assert self._loader is not None
        self._indices.wanted = indices
        if not self._loader.num_workers:
            yield from self._loader
            return
        with closing(WorkerGuard(self._processes, self._patience, self._hurried)) as guard:
            with guard.waiting():
                items = _started(self._loader)
            self._processes[:] = loader_workers(items)
            try:
                for _ in indices:
                    with guard.waiting():
                        item = _next(items)
                    yield item
            finally:
                del items  # a traceback would keep the workers alive

    def close(self) -> None:
        """torch ends the workers that listen. One that is stuck would keep this process from exiting."""
        self._loader = None
        for process in self._processes:
            process.kill()


def _next(items: Iterator[Any]) -> Any:
    """torch looks for dead workers only when its timeout passes."""
    while True:
        try:
            with loader_timeout(items, POLL_SECONDS):
                return next(items)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    """Without torch's handler of a worker's death, which would raise in the middle of a step."""
    if threading.current_thread() is not threading.main_thread():
        return iter(loader)
    before = signal.getsignal(signal.SIGCHLD)
    try:
        return iter(loader)
    finally:
        signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)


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
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid != os.getppid():  # it died too early for that, and for torch's own watch
        os._exit(1)
