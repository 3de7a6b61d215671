"""Writes features to a .npz file without holding them in memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from ...models import InputError
from ...models.atomic import replacing
from ..inference import Prediction
from ..monitoring import log

_BYTES_PER_CHARACTER = np.dtype("<U1").itemsize


def write_embeddings(predictions: Iterable[Prediction], output: Path) -> None:
    """Writes the arrays `features` and `paths`.

    An array's header needs its length, which damaged files leave unknown until the end. So the rows wait in temporary
    files. Each path is stored there after its length, since NumPy pads all strings to the longest.
    """
    with (
        replacing(output) as partial,
        tempfile.TemporaryFile(dir=partial.parent) as features,
        tempfile.TemporaryFile(dir=partial.parent) as paths,
    ):
        count = 0
        longest = 0
        for prediction in predictions:
            row = prediction.record["features"].astype("<f4")
            path = str(prediction.path)
            features.write(row.tobytes())
            paths.write(len(path).to_bytes(4) + np.array(path, f"<U{len(path)}").tobytes())
            count += 1
            longest = max(longest, len(path))
        if not count:
            raise InputError("none of the files could be read")
        features.seek(0)
        paths.seek(0)
        with zipfile.ZipFile(partial, "w") as archive:
            with _open_array(archive, "features", "<f4", (count, *row.shape)) as member:
                shutil.copyfileobj(features, member)
            with _open_array(archive, "paths", f"<U{longest}", (count,)) as member:
                for _ in range(count):
                    text = paths.read(_BYTES_PER_CHARACTER * int.from_bytes(paths.read(4)))
                    member.write(text.ljust(_BYTES_PER_CHARACTER * longest, b"\0"))
    log.info(f"Wrote features of the shape {[count, *row.shape]} to {output}")


def _open_array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    """Adds a .npy member with its header, and returns it open for the values."""
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member
