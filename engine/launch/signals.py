"""The signals that ask a run to stop, and the one that tells a process of its parent's death."""

import ctypes
import os
import signal
import sys

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def signal_on_parent_death(number: signal.Signals) -> None:
    """Asks Linux to send this process the signal when its parent dies. Does nothing on other systems."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def stop_with_the_launcher() -> None:
    """Makes this rank get SIGTERM when torchrun dies.

    torchrun gives each rank a session of its own, in which it would otherwise keep training.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        signal_on_parent_death(signal.SIGTERM)
