"""Knows files by their bytes, so that links, copies and moved files are recognised.

Most files are told apart by their size, and most of the rest by one block. Only those that still match are read whole.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from ...models.parallel import World
from .sources import share_out_counted
from .splits import Named, Samples, unwrapped

# A row for each file. Runs store such tables.
CONTENTS = np.dtype([("name", "<u8"), ("size", "<i8"), ("block", "<u8"), ("whole", "<u8")])
_BLOCK_BYTES = 4096
_PIECE_BYTES = 2**16
_MOST_PIECES = 256  # so a video of gigabytes is known by 16 MiB, spread evenly over it
_FILES_PER_JOB = 256


def hash_of(content: bytes) -> int:
    """Returns a hash of 64 bits that is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def name_hashes(samples: Samples) -> np.ndarray:
    """Returns a hash of each sample's name."""
    named, indices = unwrapped(samples)
    assert isinstance(named, Named)
    return np.fromiter(map(partial(_name_hash, named), indices.tolist()), np.uint64, len(indices))


def read_contents(samples: Samples, world: World) -> np.ndarray:
    """Returns a row of CONTENTS for each sample. All ranks call this, and share the reading."""
    return _for_each_file(_contents, CONTENTS, samples, world, "identifying")


def find_copies(samples: Samples, contents: np.ndarray, world: World) -> tuple[np.ndarray, np.ndarray]:
    """Returns the samples whose files have any of these `contents`, and their `whole` hashes. All ranks call this."""
    named, indices = unwrapped(samples)
    assert isinstance(named, Named)
    known_sizes = named.known_sizes()
    if known_sizes is None:
        sizes = _for_each_file(_size, np.dtype("<i8"), samples, world, "measuring")
    else:
        sizes = known_sizes[indices]
    found = np.flatnonzero(np.isin(sizes, contents["size"]))
    blocks = _for_each_file(_block_hash, np.dtype("<u8"), samples, world, "comparing", found)
    found = found[np.isin(blocks, contents["block"])]
    wholes = _for_each_file(_contents, CONTENTS, samples, world, "comparing", found)["whole"]
    is_copy = np.isin(wholes, contents["whole"])
    return found[is_copy], wholes[is_copy]


def _for_each_file(
    measure: Callable[[Named, int], object],
    dtype: np.dtype,
    samples: Samples,
    world: World,
    title: str,
    chosen: np.ndarray | None = None,
) -> np.ndarray:
    """Returns `measure` of each sample, or each `chosen` one. A file that several rows name is measured once."""
    named, indices = unwrapped(samples)
    assert isinstance(named, Named)
    indices = indices if chosen is None else indices[chosen]
    if not len(indices):
        return np.empty(0, dtype)
    distinct, places = np.unique(named.first_rows()[indices], return_inverse=True)
    jobs = np.split(distinct, range(_FILES_PER_JOB, len(distinct), _FILES_PER_JOB))

    def work(job: np.ndarray) -> np.ndarray:
        return np.array([measure(named, index) for index in job.tolist()], dtype)

    results = share_out_counted(world, work, jobs, f"{title} files, against leaks between the splits", "batches")
    return np.concatenate(results)[places]


def _name_hash(named: Named, index: int) -> int:
    return hash_of(os.fsencode(named.identifier(index)))


def _size(named: Named, index: int) -> int:
    """Returns a file's size, or 0 if it cannot be read. The loader reports that."""
    file = named.file(index)
    with suppress(OSError):
        return os.stat(file).st_size if isinstance(file, Path) else file.open("rb").seek(0, os.SEEK_END)
    return 0


def _block_hash(named: Named, index: int) -> int:
    return _contents(named, index, reads_whole=False)[2]


def _contents(named: Named, index: int, reads_whole: bool = True) -> tuple[int, int, int, int]:
    """Returns a row of CONTENTS. A sample without readable bytes is known by its place."""
    name = _name_hash(named, index)
    file = named.file(index)
    with suppress(OSError), file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(0, (size - _BLOCK_BYTES) // 2))
        block = hash_of(stream.read(_BLOCK_BYTES))
        if size:
            return name, size, block, _whole_hash(stream, size) if reads_whole and size > _BLOCK_BYTES else block
    place = os.path.abspath(file) if isinstance(file, Path) else named.identifier(index)
    stand_in = hash_of(os.fsencode(place))
    return name, 0, stand_in, stand_in


def _whole_hash(stream: IO[bytes], size: int) -> int:
    checksum = hashlib.sha256(str(size).encode())  # the fastest of hashlib's, on processors with SHA instructions
    for start in range(0, size, max(_PIECE_BYTES, size // _MOST_PIECES)):
        stream.seek(start)
        checksum.update(stream.read(_PIECE_BYTES))
    return hash_of(checksum.digest())
