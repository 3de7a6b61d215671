"""What makes CPU ranks faster, and that no GPU job uses. It changes no result beyond rounding."""

from .direct import DirectTransport
from .process import network_identity, spare_memory_for, tune_for_cpu

__all__ = ["DirectTransport", "network_identity", "spare_memory_for", "tune_for_cpu"]
