"""Compiles the library that is preloaded in the place of CUDA, cuBLAS and NCCL. It does not import torch."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_SOURCES = Path(__file__).with_name("cpp")
_NVML = "libnvidia-ml.so.1"
_BUILDS = Path(__file__).parents[3] / "build/fake-cuda"


def what_is_missing():
    """Returns why the simulator cannot run here, or None if it can."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if not shutil.which("g++"):
        return "the simulated GPU needs g++"
    if not all(folder.is_dir() for folder in _header_folders()):
        return "the simulated GPU needs torch's CUDA 13 wheel, with Triton"
    return None


def preload_environment():
    """Builds the library if need be, and returns the variables with which a new process uses it."""
    library = _built_library()
    return {
        "LD_PRELOAD": f"{library} {library.with_name(_NVML)}",
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Kernels that were tuned on this device must never reach a real one.
        "TORCHINDUCTOR_CACHE_DIR": str(library.parent / "inductor"),
        "TRITON_CACHE_DIR": str(library.parent / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(library.parent),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _header_folders():
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    return [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]


def _built_library():
    digest = hashlib.sha256(str(_header_folders()).encode())
    for path in sorted(_SOURCES.iterdir()):
        digest.update(path.read_bytes())
    folder = _BUILDS / digest.hexdigest()[:12]
    library = folder / "libcuda.so.1"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    _compile([_SOURCES / "nvml.cpp"], folder / _NVML)
    _compile([path for path in sorted(_SOURCES.glob("*.cpp")) if path.stem != "nvml"], library)
    with suppress(FileExistsError):
        (folder / "libcuda.so").symlink_to(library.name)  # the name that Triton links against
    return library


def _compile(sources, library):
    """As one unit, so that the standard library's headers are parsed once."""
    partial = library.with_name(f"partial-{os.getpid()}")
    unit = "".join(f'#include "{path}"\n' for path in sources)
    command = ["g++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    command += [f"-I{headers}" for headers in _header_folders()]
    subprocess.run([*command, "-xc++", "-", "-o", partial], input=unit, text=True, check=True)
    partial.rename(library)
