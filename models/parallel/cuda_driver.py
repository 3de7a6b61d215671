"""Asks NVIDIA's driver itself why torch sees no GPU, so that a GPU job never trains on the CPU by accident."""

import ctypes
import os
from pathlib import Path

import torch

_NO_DEVICE = 100  # a CUresult
_STUB_LIBRARY = 34  # a CUresult
_DEVICE_FILES = Path("/dev")
_GPU_FILES = "nvidia[0-9]*"
_OLDEST_BUILD = "cu126"  # of the supported torch releases. It runs on any CUDA 12 driver.


def why_gpus_are_unusable() -> str | None:
    """Returns the cause and the remedy if this process has a GPU that torch cannot use, and None if it has none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    status = driver.cuInit(0)
    if status in (_NO_DEVICE, _STUB_LIBRARY):
        return None
    if status:
        if not gpus_within_reach():
            return None
        return f"NVIDIA's driver does not start on this node (CUDA error {status}). See what nvidia-smi says"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    supported = f"{major}.{version.value % 1000 // 10}"
    release = torch.__version__.partition("+")[0]
    if torch.version.cuda is None:
        return f"this node has a GPU, and torch {release} was built without CUDA. Install its CUDA {major} build"
    needed = int(torch.version.cuda.partition(".")[0])
    if major >= needed:
        return f"this node has a GPU, and torch {release} cannot start CUDA. See `python -m torch.utils.collect_env`"
    problem = f"this node's driver supports CUDA {supported}, and torch {release} needs one for CUDA {needed}"
    if major < 12:
        return f"{problem}. No supported torch runs on it: update the driver"
    return (
        f"{problem}. Update the driver, or install torch=={release}+{_OLDEST_BUILD} with its torchvision: "
        "pytorch.org/get-started/locally gives the command for CUDA 12.6"
    )


def gpus_within_reach() -> int:
    """Counts the GPUs whose device files this process may open. SLURM's cgroups leave the others listed, but locked."""
    count = 0
    for path in _DEVICE_FILES.glob(_GPU_FILES):
        try:
            os.close(os.open(path, os.O_RDONLY))
        except OSError:
            continue
        count += 1
    return count
