"""Keeps compiled CPU kernels apart by processor.

torch's cache does not: on shared storage it hands out kernels for another vector width, which give wrong results.
"""

import hashlib
import os
import platform
import re
from pathlib import Path

import torch

from ..torch_internals import inductor_cache_folder


def key_kernel_cache_by_processor() -> None:
    """Moves `torch.compile`'s cache into a subfolder that is named after this processor's instruction sets."""
    name = f"cpu-{hashlib.sha256(_instruction_sets().encode()).hexdigest()[:12]}"
    folder = inductor_cache_folder()
    if folder.name != name:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / name)


def _instruction_sets() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    flags = re.search(r"^(flags|Features)\s*:.*", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {flags[0] if flags else ''}"
