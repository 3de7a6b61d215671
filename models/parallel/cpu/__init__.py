"""What only CPU ranks use, mostly to be faster. It changes no result beyond rounding."""

from .direct import DirectTransport
from .kernel_cache import key_kernel_cache_by_processor
from .native import NativeOnGloo
from .process import network_identity, spare_memory_for, tune_for_cpu

__all__ = [
    "DirectTransport",
    "NativeOnGloo",
    "key_kernel_cache_by_processor",
    "network_identity",
    "spare_memory_for",
    "tune_for_cpu",
]
