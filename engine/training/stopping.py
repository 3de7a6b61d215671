"""Turning signals into a request to stop, which all ranks act on at the same step."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...models.parallel import World
from ..launch import STOP_SIGNALS


class StopRequests:
    """Every rank calls this at the same points. It tells whether any rank wants to stop.

    If `late`, it gives the vote that began at the call before, so that no rank waits for the others to catch up.
    """

    def __init__(self, world: World, late: bool, has_other_reason: Callable[[], bool]) -> None:
        self._world, self._has_other_reason = world, has_other_reason
        self._under_way: deque[Callable[[], bool]] = deque([lambda: False] if late else [])
        self._received: str | None = None

    def __call__(self) -> bool:
        self._under_way.append(self._world.start_vote(self.is_signalled() or self._has_other_reason()))
        return self._under_way.popleft()()

    def is_signalled(self) -> bool:
        """This rank."""
        return self._received is not None

    def cause(self) -> str | None:
        """The signal's name. Every rank calls this."""
        return next(filter(None, self._world.collect(self._received)), None)

    def note(self, number: int, frame: object) -> None:
        self._received = self._received or signal.Signals(number).name

    def finish(self) -> None:
        while self._under_way:
            self._under_way.popleft()()


@contextmanager
def stop_requests(
    world: World, late: bool, has_other_reason: Callable[[], bool] = lambda: False
) -> Iterator[StopRequests]:
    requests = StopRequests(world, late, has_other_reason)
    previous = {number: signal.signal(number, requests.note) for number in STOP_SIGNALS if _is_ours(number)}
    try:
        yield requests
        requests.finish()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_ours(number: signal.Signals) -> bool:
    """nohup, or the user's program, may have its own use for the rarer ones."""
    if threading.current_thread() is not threading.main_thread():
        return False
    return number in (signal.SIGTERM, signal.SIGINT) or signal.getsignal(number) == signal.SIG_DFL
