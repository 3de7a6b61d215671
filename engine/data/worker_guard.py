"""Noticing that a worker of the loader is dead or stuck."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from ...models.errors import InputError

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
