"""The loader's worker processes: how many there are, and a DataLoader that reports a dead or stuck one."""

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
from ..launch import STOP_SIGNALS, signal_on_parent_death

_MAX_DEFAULT_WORKERS = 32
_PREFETCH_FACTOR = 2  # DataLoader's default: items in flight per worker
_MAX_PREFETCHED_BYTES = 2**30  # for all of a loader's workers. They are held in shared memory, and then pinned.
_POLL_SECONDS = 0.2
_TIMEOUT_WHEN_STOPPING = 10  # of the 30 seconds that torchrun and SLURM allow after SIGTERM


def default_workers(cores: int, sample_bytes: int) -> int:
    """Returns one worker per core. A rank with three cores or more keeps one for itself, and huge samples get fewer."""
    by_cores = cores - 1 if cores > 2 else cores
    by_memory = max(1, _MAX_PREFETCHED_BYTES // (_PREFETCH_FACTOR * sample_bytes))
    return min(_MAX_DEFAULT_WORKERS, by_cores, by_memory)


def samples_per_item(workers: int, sample_bytes: int) -> int:
    """Returns how many samples a worker may deliver at once, so that the prefetched bytes stay within their limit."""
    return max(1, _MAX_PREFETCHED_BYTES // (_PREFETCH_FACTOR * max(1, workers) * sample_bytes))


class Workers:
    """Persistent workers that give `dataset[index]` in order. With a count of 0, this process does the work."""

    def __init__(
        self,
        dataset: Dataset[Any],
        count: int,
        pin_memory: bool = False,
        timeout: float = math.inf,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        """Allows `timeout` seconds per item, and only a few once `is_stopping()`. The first fetch forks the workers."""
        self._sampler = _RangeSampler()
        self._timeout = timeout
        self._is_stopping = is_stopping
        self._processes: list[BaseProcess] = []
        self._loader: DataLoader[Any] | None = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._sampler,
            num_workers=count,
            collate_fn=_identity,
            pin_memory=pin_memory,
            worker_init_fn=_init_worker,
            multiprocessing_context="fork" if count else None,  # a user's Dataset need not be picklable
            persistent_workers=count > 0,
        )

    def fetch(self, indices: range) -> Generator[Any, None, None]:
        """Yields the items at `indices`. Raises an `InputError` if a worker dies or is stuck."""
        assert self._loader is not None
        self._sampler.indices = indices
        if not self._loader.num_workers:
            yield from self._loader
            return
        with closing(_WorkerWatchdog(self._processes, self._timeout, self._is_stopping)) as watchdog:
            with watchdog.waiting():
                items = _start(self._loader)
            self._processes[:] = loader_workers(items)  # in place, since the watchdog holds this list
            try:
                for _ in indices:
                    with watchdog.waiting():
                        item = _next(items)
                    yield item
            finally:
                del items  # a traceback would keep the workers alive

    def close(self) -> None:
        """Kills the workers. torch ends only those that respond, and a stuck one would keep this process alive."""
        self._loader = None
        for process in self._processes:
            process.kill()


class _WorkerWatchdog:
    """A thread that kills stuck workers. DataLoader's own timeout does not cover the hand-over of a tensor."""

    def __init__(self, processes: list[BaseProcess], timeout: float, is_stopping: Callable[[], bool]) -> None:
        self._processes = processes
        self._timeout = timeout
        self._is_stopping = is_stopping
        self._waiting_since: float | None = None
        self._stuck_seconds: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="loader watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Times a wait for the workers. If it fails because one is stuck or dead, raises an `InputError` instead."""
        self._waiting_since = time.monotonic()
        try:
            yield
        except Exception:
            if self._stuck_seconds is not None:
                advice = "Check the data's storage, or raise parallel.timeout."
                raise InputError(f"the loader gave no batch for {self._stuck_seconds:.0f} s. {advice}") from None
            time.sleep(_POLL_SECONDS)  # a dying worker closes its sockets before it is gone
            for process in self._processes:
                if not process.is_alive():
                    raise InputError(_dead_worker_message(process)) from None
            raise
        finally:
            self._waiting_since = None

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            since = self._waiting_since  # read once, since the other thread may clear it
            waited = 0 if since is None else time.monotonic() - since
            if waited > self._timeout or (self._is_stopping() and waited > _TIMEOUT_WHEN_STOPPING):
                self._stuck_seconds = waited
                for process in self._processes:
                    process.kill()  # they ignore SIGTERM
                return


class _RangeSampler:
    """A sampler whose range can be replaced, so that the same workers serve one fetch after another."""

    def __init__(self) -> None:
        self.indices = range(0)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)


def _dead_worker_message(worker: BaseProcess) -> str:
    status = worker.exitcode or 0
    how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    return f"a worker of the loader (process {worker.pid}) {how}. If memory ran out, lower data.workers."


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    """Returns the loader's iterator, without torch's SIGCHLD handler, which would raise in the middle of a step."""
    if threading.current_thread() is not threading.main_thread():
        return iter(loader)
    previous_handler = signal.getsignal(signal.SIGCHLD)
    try:
        return iter(loader)
    finally:
        signal.signal(signal.SIGCHLD, previous_handler or signal.SIG_DFL)


def _next(items: Iterator[Any]) -> Any:
    """Waits for the next item in short spells, since torch looks for dead workers only when its timeout passes."""
    while True:
        try:
            with loader_timeout(items, _POLL_SECONDS):
                return next(items)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise


def _identity(item: Any) -> Any:
    return item


def _init_worker(worker_id: int) -> None:
    """Makes a worker ignore stop signals, and die with the trainer.

    The whole process group is signalled, and the trainer still needs its batch to finish the step and save.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal_on_parent_death(signal.SIGKILL)
    parent = multiprocessing.parent_process()
    if parent is not None and parent.pid != os.getppid():  # it died too early for that signal, and for torch's check
        os._exit(1)
