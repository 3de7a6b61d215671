"""Turns signals into a request to stop, which all ranks act on at the same step."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...models.parallel import World
from ..launch import STOP_SIGNALS


class StopRequests:
    """Tells, when called, whether any rank wants to stop. Every rank must call it at the same points.

    If `late`, a call gives the result of the vote that the call before began, so no rank waits for the others.
    """

    def __init__(self, world: World, late: bool, has_other_reason: Callable[[], bool]) -> None:
        self._world = world
        self._has_other_reason = has_other_reason
        self._pending_votes: deque[Callable[[], bool]] = deque([lambda: False] if late else [])
        self._signal_name: str | None = None

    def __call__(self) -> bool:
        wants_to_stop = self.is_signalled() or self._has_other_reason()
        self._pending_votes.append(self._world.start_vote(wants_to_stop))
        wait_for_oldest = self._pending_votes.popleft()
        return wait_for_oldest()

    def is_signalled(self) -> bool:
        """Returns whether this rank has received a signal."""
        return self._signal_name is not None

    def cause(self) -> str | None:
        """Returns the name of the signal that some rank received, if any. Every rank must call this."""
        return next(filter(None, self._world.collect(self._signal_name)), None)

    def handle_signal(self, number: int, frame: object) -> None:
        self._signal_name = self._signal_name or signal.Signals(number).name

    def finish(self) -> None:
        """Waits for the votes that are still in flight."""
        for wait in self._pending_votes:
            wait()
        self._pending_votes.clear()


@contextmanager
def stop_requests(
    world: World, late: bool, has_other_reason: Callable[[], bool] = lambda: False
) -> Iterator[StopRequests]:
    """Handles the stop signals for the length of the block, and then restores the earlier handlers."""
    requests = StopRequests(world, late, has_other_reason)
    previous = {number: signal.signal(number, requests.handle_signal) for number in STOP_SIGNALS if _may_handle(number)}
    try:
        yield requests
        requests.finish()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _may_handle(number: signal.Signals) -> bool:
    """Returns whether to take over a signal. nohup or the user's program keeps any but SIGTERM and SIGINT."""
    if threading.current_thread() is not threading.main_thread():
        return False
    return number in (signal.SIGTERM, signal.SIGINT) or signal.getsignal(number) == signal.SIG_DFL
