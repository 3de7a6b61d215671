"""Turning SIGTERM and Ctrl-C into a request that all ranks act on at the same step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..models.parallel.world import World


@contextmanager
def stop_requests(world: World) -> Iterator[Callable[[], bool]]:
    """Yields a function that every rank calls at the same points. It tells whether any rank was signalled."""
    signalled = []
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda received, _: signalled.append(received)) for number in numbers}
    try:
        yield lambda: world.any(bool(signalled))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
