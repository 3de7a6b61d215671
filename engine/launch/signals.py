"""Which signals ask a run to stop, and how a process learns that its parent is gone. It does not import torch."""

import ctypes
import os
import signal
import sys

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def when_parent_dies(number: signal.Signals) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def stop_with_the_launcher() -> None:
    """torchrun gives each rank a session of its own, in which it would train on after torchrun was killed."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        when_parent_dies(signal.SIGTERM)
