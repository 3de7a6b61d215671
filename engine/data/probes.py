"""A few samples in brief, by which a run knows its data again where names and lengths are the same."""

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
_TOLERANCE = 1e-4  # another processor may round a Dataset's transforms otherwise


def take_probes(samples: Samples) -> list[Probe]:
    """Returns none for a Dataset that draws from generators of its own, since it never gives a sample twice."""
    indices = np.unique(np.linspace(0, len(samples) - 1, min(_COUNT, len(samples))).astype(int)).tolist()
    with host_generators_restored():
        first, again = ([_probe(samples, index) for index in indices] for _ in range(2))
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
    reseed_host("probe", index)
    try:
        numbers = [number for part in samples[index].values() for number in _brief(part)]
    except Exception:  # the loader says what is wrong, or passes over it
        return None
    return [number if math.isfinite(number) else 0.0 for number in numbers]


def _brief(part: Any) -> list[float]:
    source = as_file(part)
    if hasattr(source, "open") and not (isinstance(part, str) and not os.path.isfile(part)):  # a label may be text
        with source.open("rb") as file:
            return [float(zlib.crc32(file.read(_BYTES_READ)))]
    values = part.double().cpu().numpy() if isinstance(part, torch.Tensor) else np.asarray(part)
    if values.dtype.kind not in "biuf" or not values.size:
        return []
    return [float(np.nan_to_num(values).mean(dtype=np.float64)), float(np.nan_to_num(values).std(dtype=np.float64))]
