"""Reads the tensors in a file of `torch.save`, without running code from it."""

import argparse
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ...errors import InputError
from .legacy_pickles import load_legacy

_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePath", "PurePosixPath", "PureWindowsPath")
# What training scripts save along with their weights. None of these is imported or called.
_IGNORED_GLOBALS = (
    *(f"numpy.{core}.multiarray.{maker}" for core in ("core", "_core") for maker in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
    *(f"{module}.{kind}" for module in ("pathlib", "pathlib._local") for kind in _PATHS),
    *(f"datetime.{kind}" for kind in ("date", "datetime", "time", "timedelta", "timezone")),
    *(f"builtins.{kind}" for kind in ("frozenset", "range", "slice")),
    "types.SimpleNamespace",
)
_OTHER_ARCHIVES = {
    "constants.pkl": "a TorchScript program. If you trust it, load it in an older torch, and save its state dict",
    ".npy": "a NumPy archive. timm loads JAX's ViTs from those, and can save them as a state dict",
}


class _Ignored:
    """Stands in for an object that is not needed."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def unpickle_tensors(path: Path) -> Any:
    """Returns the saved object, with placeholders for `_IGNORED_GLOBALS`. Refuses a file that names any other class."""
    allowed = {"argparse.Namespace": argparse.Namespace} | dict.fromkeys(_IGNORED_GLOBALS, _Ignored)
    try:
        if not zipfile.is_zipfile(path):
            return load_legacy(path, allowed)
        _refuse_other_archives(path)
        by_name: list[Any] = [(kind, name) for name, kind in allowed.items()]
        with torch.serialization.safe_globals(by_name), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except InputError:
        raise
    except (
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        MemoryError,
    ) as error:
        raise InputError(f"{path} {_cause(str(error))}") from None


def _refuse_other_archives(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    for ending, kind in _OTHER_ARCHIVES.items():
        if any(member.endswith(ending) for member in members):
            raise InputError(f"{path} is {kind}.")
    if not any(member.endswith("data.pkl") for member in members):
        raise InputError(f"{path} is a zip archive, and not one that torch.save wrote. Unpack it first.")


def _cause(message: str) -> str:
    """Returns what an unpickler's error message means for the user."""
    match = re.search(r"GLOBAL (\S+)", message)
    if match:
        return f"holds a pickled Python object ({match[1]}), which could run code. Save only the state dict."
    if "Unsupported operand 149" in message:  # the frames of later protocols
        return "is a pickle of protocol 4 or 5, which torch cannot read safely. Save it with torch.save's defaults."
    if "Invalid magic number" in message:
        return "is a pickle that torch.save did not write"
    return "is cut short, damaged, or not a PyTorch file"
