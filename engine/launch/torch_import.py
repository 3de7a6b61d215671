"""Context managers for the seconds in which a command imports torch."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pauses the garbage collector during the imports, and then freezes what they created.

    Modules last as long as the process, so the collector need not visit them, now or between steps.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        with quiet_interrupts():
            yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports at the exit that its objects have leaked
        gc.enable()


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Makes Ctrl-C exit at once with status 130.

    Within an import, KeyboardInterrupt would become pages of traceback, or be swallowed.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
