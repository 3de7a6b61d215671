"""What makes CPU ranks faster, and that no GPU job uses. It changes no result beyond rounding."""

from .direct import DirectTransport
from .process import tune_for_cpu

__all__ = ["DirectTransport", "tune_for_cpu"]
