"""Knows files by their bytes, so that links, copies and moved files are recognised.

Most files are told apart by their size, and most of the rest by one block. Only those that still match are read whole.
"""

import hashlib
import io
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

import numpy as np

from ...models.parallel import World
from .sources import share_out_counted
from .splits import Files, Named, Samples, unwrapped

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


def _plain_path(named: Named, index: int) -> str | None:
    """Returns a sample's path if it is a file on a disk. Building a `Path` would cost more than reading a block."""
    return os.path.join(named.root, named.name(index)) if type(named) is Files else None


def _open(named: Named, index: int) -> IO[bytes]:
    path = _plain_path(named, index)
    return named.file(index).open("rb") if path is None else io.FileIO(path)


def _size(named: Named, index: int) -> int:
    """Returns a file's size, or 0 if it cannot be read. The loader reports that."""
    path = _plain_path(named, index)
    try:
        if path is not None:
            return os.stat(path).st_size
        with _open(named, index) as stream:
            return stream.seek(0, os.SEEK_END)
    except OSError:
        return 0


def _block_hash(named: Named, index: int) -> int:
    try:
        with _open(named, index) as stream:
            size = stream.seek(0, os.SEEK_END)
            return _middle_checksum(stream, size) if size else _place_hash(named, index)
    except OSError:
        return _place_hash(named, index)


def _contents(named: Named, index: int) -> tuple[int, int, int, int]:
    """Returns a row of CONTENTS."""
    name = _name_hash(named, index)
    with suppress(OSError), _open(named, index) as stream:
        size = stream.seek(0, os.SEEK_END)
        if size:
            return name, size, _middle_checksum(stream, size), _whole_hash(stream, size)
    place = _place_hash(named, index)
    return name, 0, place, place


def _place_hash(named: Named, index: int) -> int:
    """Returns what stands in for the hashes of a file without readable bytes."""
    path = _plain_path(named, index)
    return hash_of(os.fsencode(named.identifier(index) if path is None else os.path.abspath(path)))


def _middle_checksum(stream: IO[bytes], size: int) -> int:
    stream.seek(max(0, (size - _BLOCK_BYTES) // 2))
    return zlib.crc32(stream.read(_BLOCK_BYTES))


def _whole_hash(stream: IO[bytes], size: int) -> int:
    checksum = hashlib.sha256(str(size).encode())  # the fastest of hashlib's, on processors with SHA instructions
    for start in range(0, size, max(_PIECE_BYTES, size // _MOST_PIECES)):
        stream.seek(start)
        checksum.update(stream.read(_PIECE_BYTES))
    return hash_of(checksum.digest())
