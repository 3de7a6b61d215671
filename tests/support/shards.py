"""Tar files of samples."""

import io
import tarfile

import numpy as np
from PIL import Image


def encoded(pixels, format="PNG"):
    Image.fromarray(pixels).save(stream := io.BytesIO(), format)
    return stream.getvalue()


def noise(seed, size=(8, 8)):
    return np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)


def write_tar(path, members, mode="w"):
    """`members` are pairs of a name and its bytes."""
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path
