"""Turning SIGTERM and Ctrl-C into a request that all ranks act on at the same step."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...models.parallel import World


@contextmanager
def stop_requests(world: World, late: bool) -> Iterator[Callable[[], bool]]:
    """Yields a function that every rank calls at the same points. It tells whether any rank was signalled.

    If `late`, it gives the vote that began at the call before, so that no rank waits for the others to catch up.
    """
    signalled: list[int] = []
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda received, _: signalled.append(received)) for number in numbers}
    under_way: deque[Callable[[], bool]] = deque([lambda: False] if late else [])

    def requested() -> bool:
        under_way.append(world.start_vote(bool(signalled)))
        return under_way.popleft()()

    try:
        yield requested
        for outcome in under_way:
            outcome()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
