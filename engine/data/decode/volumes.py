"""Reads NIfTI volumes in one common orientation, and writes results on a volume's own grid."""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np

from .extents import Extent
from .files import DamagedSample

VOLUME_SUFFIXES = (".nii", ".nii.gz")
# Frames run towards the head, rows to the back and columns to the left, as radiologists view axial slices.
USUAL_ORIENTATION = "SPL"
_VALUES_PER_PIXEL = 16  # for data.max_pixels, so that a whole-body scan passes by default
_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
_MOST_SAMPLED = 2**18
_GRID_TOLERANCE = 0.1  # voxels


def is_volume(item: Any) -> bool:
    """Returns whether a sample's image or mask is the path of a NIfTI file."""
    return isinstance(item, Path) and item.name.lower().endswith(VOLUME_SUFFIXES)


class Volume:
    """A NIfTI file whose axes are permuted and flipped to the nearest of an `orientation`, which changes no value.

    Only the header is read at first. An uncompressed file is memory-mapped, and a compressed one is decoded once.
    """

    def __init__(self, path: Path, orientation: str, max_pixels: int) -> None:
        import nibabel
        from nibabel import orientations

        self.path = path
        with self._reading():
            self._image = cast(Any, nibabel.load(path))
            shape = self._image.shape
            if len(shape) < 3 or not math.prod(shape) or sum(length > 1 for length in shape[3:]) > 1:
                raise ValueError(f"it has the shape {list(shape)}, and a volume has three sides and perhaps channels")
            if self._image.get_data_dtype().kind not in "iuf":
                raise ValueError(f"it holds {self._image.get_data_dtype()}, which are no plain numbers")
            if math.prod(shape) > _VALUES_PER_PIXEL * max_pixels:
                limit = f"{_VALUES_PER_PIXEL} times data.max_pixels={max_pixels:,}"
                raise ValueError(f"its {math.prod(shape):,} values are past {limit}")
            stored = orientations.io_orientation(self._image.affine)
            common = orientations.axcodes2ornt(orientation)
            self._to_common = orientations.ornt_transform(stored, common)
            self._to_stored = orientations.ornt_transform(common, stored)
            unit = self._image.header.get_xyzt_units()[0]
        self.size = tuple(shape[int(axis)] for axis, _ in self._to_stored)
        self.channels = math.prod(shape[3:])
        affine = self._image.affine @ orientations.inv_ornt_aff(self._to_common, shape[:3])
        self._affine = affine[:3] * _MILLIMETRES.get(unit, 1.0)
        self.spacing = tuple(np.linalg.norm(self._affine[:, :3], axis=0).tolist())  # in millimetres

    def size_at(self, spacing: Sequence[float]) -> tuple[int, ...]:
        """Returns the number of voxels along each side after resampling to this spacing."""
        sides = zip(self.size, self.spacing, spacing, strict=True)
        # Headers have 32 bits, and their rounding must not decide a tie.
        return tuple(max(1, round(round(side * own / wanted, 3))) for side, own, wanted in sides)

    def read(self, extent: Extent) -> np.ndarray:
        """Returns the values, with the header's slope and intercept, as [depth, height, width, channels]."""
        from nibabel.volumeutils import apply_read_scaling

        proxy = self._image.dataobj
        values = apply_read_scaling(self._unscaled[extent], proxy.slope, proxy.inter)
        return np.array(values, values.dtype.newbyteorder("="), order="C")

    @cached_property
    def sampled(self) -> np.ndarray:
        """The values on a regular lattice, as [voxels, channels]. They stand for all in statistics."""
        step = math.ceil((math.prod(self.size) / _MOST_SAMPLED) ** (1 / 3))
        return self.read((slice(None, None, step),) * 3).reshape(-1, self.channels)

    def require_grid_of(self, image: "Volume") -> None:
        """Raises DamagedSample unless each voxel of this mask lies where the image's does."""
        if self.size != image.size:
            sizes = ["x".join(map(str, one._image.shape[:3])) for one in (self, image)]
            raise DamagedSample(f"{self.path} has {sizes[0]} voxels, and its image has {sizes[1]} in its own axes")
        corners = np.array([(*corner, 1) for corner in product(*((0, side) for side in self.size))])
        distance = np.linalg.norm(corners @ (self._affine - image._affine).T, axis=1).max()
        if distance > _GRID_TOLERANCE * min(image.spacing):
            raise DamagedSample(
                f"{self.path} lies on another grid than its image: their voxels are up to {distance:.3g} mm apart"
            )

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        """Returns [depth, height, width, ...] with the first three axes as the file has them."""
        from nibabel.orientations import apply_orientation

        return apply_orientation(values, self._to_stored)

    def encode(self, values: np.ndarray) -> bytes:
        """Returns a file like this one that holds values from `as_stored`. Of the header it keeps only the grid."""
        own = self._image.header
        result = type(self._image)(values, None, dtype=values.dtype)
        for name in own:
            if name.startswith(("qform", "sform", "quatern", "qoffset", "srow")) or name == "xyzt_units":
                result.header[name] = own[name]
        result.header["pixdim"][:4] = own["pixdim"][:4]
        content = result.to_bytes()
        return gzip.compress(content, compresslevel=3, mtime=0) if self.path.suffix.lower() == ".gz" else content

    @cached_property
    def _unscaled(self) -> np.ndarray:
        from nibabel.orientations import apply_orientation

        with self._reading():
            values = self._image.dataobj.get_unscaled()
        return apply_orientation(values.reshape(*values.shape[:3], self.channels, order="F"), self._to_common)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        from nibabel.filebasedimages import ImageFileError
        from nibabel.spatialimages import HeaderDataError

        try:
            yield
        except (OSError, ValueError, EOFError, KeyError, zlib.error, ImageFileError, HeaderDataError) as error:
            cause = str(error).partition("\n")[0]
            raise DamagedSample(f"{self.path} cannot be read: {cause}") from None
