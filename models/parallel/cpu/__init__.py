"""What only CPU ranks use, mostly to be faster. It changes no result beyond rounding."""

from .direct import DirectTransport
from .native import NativeOnGloo
from .process import network_identity, spare_memory_for, tune_for_cpu

__all__ = ["DirectTransport", "NativeOnGloo", "network_identity", "spare_memory_for", "tune_for_cpu"]
