"""Probes: short summaries of a few samples, by which a run notices other data of the same names and length."""

import math
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...models.parallel import host_generators_restored, reseed_host
from .decode.files import as_file
from .splits import Samples

Probe = list[float] | None  # None if the sample cannot be read
_COUNT = 8
_BYTES_READ = 2**16
_TOLERANCE = 1e-4  # another processor may round a Dataset's transforms differently


def take_probes(samples: Samples) -> list[Probe]:
    """Returns probes of evenly spaced samples.

    A Dataset that draws from generators of its own gets none, since it never gives the same sample twice.
    """
    indices = np.unique(np.linspace(0, len(samples) - 1, min(_COUNT, len(samples))).astype(int)).tolist()
    with host_generators_restored():
        first = [_probe(samples, index) for index in indices]
        again = [_probe(samples, index) for index in indices]
    return first if first == again else []


def are_other_samples(earlier: Mapping[str, list[Probe]], now: Mapping[str, list[Probe]]) -> bool:
    """Returns whether most probes of a split differ. A few may, as when a damaged file was replaced."""
    for split in earlier.keys() & now.keys():
        pairs = [(old, new) for old, new in zip(earlier[split], now[split], strict=False) if old and new]
        differing = sum(len(old) != len(new) or not np.allclose(old, new, _TOLERANCE, _TOLERANCE) for old, new in pairs)
        if differing > len(pairs) / 2:
            return True
    return False


def _probe(samples: Samples, index: int) -> Probe:
    """Returns the summaries of a sample's values. Runs store them, so a source must keep its keys in order."""
    reseed_host("probe", index)
    try:
        numbers = [number for key, value in samples[index].items() for number in _summary(key, value)]
    except Exception:  # the loader says what is wrong, or skips the sample
        return None
    return [number if math.isfinite(number) else 0.0 for number in numbers]


def _summary(key: str, value: Any) -> list[float]:
    """Returns a checksum of a caption or of a file's start, the mean and deviation of numbers, or nothing."""
    if key == "text" and isinstance(value, str):
        return [float(zlib.crc32(value.encode(errors="replace")))]
    is_text = isinstance(value, str) and not os.path.isfile(value)
    file = as_file(value)
    if hasattr(file, "open") and not is_text:
        with file.open("rb") as stream:
            return [float(zlib.crc32(stream.read(_BYTES_READ)))]
    numbers = value.double().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    if numbers.dtype.kind not in "biuf" or not numbers.size:
        return []
    numbers = np.nan_to_num(numbers)
    return [float(numbers.mean(dtype=np.float64)), float(numbers.std(dtype=np.float64))]
