"""The seconds that a command spends on importing torch."""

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
    """Modules last as long as the process, so the garbage collector need not visit them, now or between steps."""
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
    """Within an import, KeyboardInterrupt becomes pages of traceback, or is swallowed."""
    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
