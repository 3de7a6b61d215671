"""Random numbers that depend on what they are for, never on which rank draws them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch


class RngKey(NamedTuple):
    """Where a forward pass stands in the run: its step, and its first sample's position in the global batch."""

    step: int
    first_sample: int


# What a compiled block's layers get for a place. The block has drawn and seeded for them, outside its graph.
IN_GRAPH = RngKey(-1, -1)


def seed_for(*purpose: int | str) -> int:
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
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
