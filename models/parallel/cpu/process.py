"""A CPU rank's process: where it runs, and settings that make it faster and change no result."""

import ctypes
import os
import platform
from contextlib import suppress

# The numbers of glibc's options for `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_LARGE_MODEL_BYTES = 500e6  # per rank


def network_identity() -> tuple[str, int]:
    """Returns a value that is equal on ranks that share a loopback interface. Containers on one machine differ."""
    namespace = "/proc/self/ns/net"
    return platform.node(), os.stat(namespace).st_ino if os.path.exists(namespace) else 0


def spare_memory_for(weight_bytes: float) -> None:
    """Makes glibc return a large model's freed tensors to the kernel. It seldom reuses their holes, and would grow."""
    if weight_bytes > _LARGE_MODEL_BYTES and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)


def tune_for_cpu() -> None:
    """Sets malloc's thresholds and the scheduling policy, for the whole process."""
    if platform.libc_ver()[0] != "glibc":
        return
    # glibc would return each large freed tensor to the kernel, which must then clear its pages again.
    libc = ctypes.CDLL(None)
    if libc.mallopt(_MMAP_THRESHOLD, 1 << 30) or libc.mallopt(_MMAP_THRESHOLD, 1 << 25):
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
    # With more ranks than cores, a rank that sends is pushed off its core by the receiver that it wakes, while it
    # still holds a lock that gloo's polling thread spins on. Threads under this policy do not push others off.
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > len(os.sched_getaffinity(0)):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
