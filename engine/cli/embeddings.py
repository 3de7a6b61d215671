"""Features as a .npz file, written without holding them in memory."""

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

_CHARACTER = np.dtype("<U1").itemsize


def write_embeddings(predictions: Iterable[Prediction], output: Path) -> None:
    """An array's header needs its length, which damaged files leave open. So the rows wait in files beside it."""
    with (
        replacing(output) as partial,
        tempfile.TemporaryFile(dir=partial.parent) as features,
        tempfile.TemporaryFile(dir=partial.parent) as paths,
    ):
        count = longest = 0
        for prediction in predictions:
            row, path = prediction.record["features"].astype("<f4"), str(prediction.path)
            features.write(row.tobytes())
            paths.write(len(path).to_bytes(4) + np.array(path, f"<U{len(path)}").tobytes())
            count, longest = count + 1, max(longest, len(path))
        if not count:
            raise InputError("none of the files could be read")
        features.seek(0)
        paths.seek(0)
        with zipfile.ZipFile(partial, "w") as archive:
            with _array(archive, "features", "<f4", (count, *row.shape)) as member:
                shutil.copyfileobj(features, member)
            with _array(archive, "paths", f"<U{longest}", (count,)) as member:
                for _ in range(count):
                    text = paths.read(_CHARACTER * int.from_bytes(paths.read(4)))
                    member.write(text.ljust(_CHARACTER * longest, b"\0"))
    log.info(f"Wrote features of the shape {[count, *row.shape]} to {output}")


def _array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member
