"""Random numbers that depend on what they are for, never on which rank draws them."""

import hashlib
import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch


class RngKey(NamedTuple):
    """Where a forward pass stands in the run: its step, and its first sample's position in the global batch."""

    step: int
    first_sample: int


# The key that a compiled block's layers get. The block has drawn their masks and set the seed outside its graph.
IN_GRAPH = RngKey(-1, -1)


class CallHistory:
    """A layer's training calls in its latest micro-batch, each of which has a key of its own."""

    def __init__(self) -> None:
        self.keys: list[RngKey] = []
        self._inputs: list[weakref.ref[torch.Tensor]] = []
        self._micro_batch = -1

    def add(self, micro_batch: int, key: RngKey, batch: torch.Tensor) -> RngKey:
        """Records a call on `batch` and returns its key. The first call of a micro-batch gets `key` itself."""
        if micro_batch != self._micro_batch:
            self.clear()
            self._micro_batch = micro_batch
        if self.keys:
            key = RngKey(seed_for("further call", key.step, len(self.keys)), key.first_sample)
        self.keys.append(key)
        self._inputs.append(weakref.ref(batch))
        return key

    def find(self, batch: torch.Tensor) -> RngKey | None:
        """Returns the key of the call that is being recomputed on `batch`, or None if that is ambiguous."""
        if len(self.keys) == 1 or not len(batch):
            return self.keys[0]
        matches = []
        for key, reference in zip(self.keys, self._inputs, strict=True):
            recorded = reference()
            if recorded is not None and recorded.data_ptr() == batch.data_ptr() and recorded.shape == batch.shape:
                matches.append(key)
        return matches[0] if len(matches) == 1 else None

    def clear(self) -> None:
        self.keys.clear()
        self._inputs.clear()


def seed_for(*purpose: int | str) -> int:
    """Returns a 63-bit seed that depends on `purpose` alone."""
    text = "\0".join(map(str, purpose))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def generator_for(*purpose: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed_for(*purpose)))


@contextmanager
def torch_seeded(device: torch.device, *purpose: int | str) -> Iterator[None]:
    """Seeds the generator that torch's dropout kernels use on `device`, and restores it afterwards."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed_for(*purpose))
    try:
        yield
    finally:
        generator.set_state(state)


def reseed_host(*purpose: int | str) -> None:
    """Seeds the three global generators that timm's and torchvision's transforms draw from."""
    seed = seed_for(*purpose)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def host_generators_restored() -> Iterator[None]:
    """Restores Python's, NumPy's and torch's global CPU generators on leaving."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
