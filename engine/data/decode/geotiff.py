"""Where an image lies on the map, as GDAL reads that."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ....models.errors import InputError
from .files import DamagedSample, File
from .images import open_stream
from .rasters import is_tiff

_CACHE_BYTES = 2**25  # GDAL's default grows with the machine's memory
_GRID_TOLERANCE = 0.1  # pixels
# Other drivers would follow a file's references to other files and to URLs.
_DRIVERS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_WORLD_FILES = (".pgw", ".jgw", ".pngw", ".jpgw", ".wld")
SIDECAR_SUFFIXES = (*_WORLD_FILES, ".aux.xml", ".msk")  # of the files that GDAL reads along with an image


@contextmanager
def gdal() -> Iterator[Any]:
    """Yields rasterio, with a cache of fixed size, and without its warning about files that have no coordinates."""
    try:
        import rasterio
        import rasterio.warp
    except ImportError:
        raise InputError("the coordinates of images need rasterio: pip install rasterio") from None
    # Listing a folder of many images would take longer than looking for each file's world file.
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        warnings.simplefilter("ignore", rasterio.errors.NodataShadowWarning)
        yield rasterio


def place_of(file: File) -> dict[str, Any]:
    """Returns the arguments of `rasterio.open` that give a new file this one's coordinates, or none if it has none."""
    driver = _driver_for(file)
    if driver is None:
        return {}
    with gdal() as rasterio, open_stream(file) as stream:
        try:
            dataset = rasterio.open(file.absolute() if isinstance(file, Path) else stream, driver=driver)
        except rasterio.RasterioIOError:  # tifffile has codecs that GDAL lacks, as for slides
            return {}
        with dataset:
            points, points_crs = dataset.gcps
            place = {"rpcs": dataset.rpcs} if dataset.rpcs else {}
            if points:
                return place | {"gcps": points, "crs": points_crs}
            if not dataset.transform.is_identity and not dataset.transform.is_degenerate:
                return place | {"transform": dataset.transform, "crs": dataset.crs}
            return place


def _driver_for(file: File) -> str | None:
    """Returns GDAL's driver for a file that may have coordinates: a TIFF, or an image with a file of them beside it."""
    with open_stream(file) as stream:
        if is_tiff(stream):
            return "GTiff"
    if not isinstance(file, Path) or file.suffix.lower() not in _DRIVERS:
        return None
    beside = [Path(f"{file}.aux.xml"), *map(file.with_suffix, _WORLD_FILES)]
    return _DRIVERS[file.suffix.lower()] if any(map(os.path.exists, beside)) else None


def gdal_tags(file: Path) -> tuple[tuple[int, int], dict[str, str]]:
    """Returns the size that GDAL finds for a file with coordinates, and its tags."""
    with gdal() as rasterio, rasterio.open(file.absolute(), driver=_driver_for(file)) as dataset:
        return dataset.shape, dataset.tags()


def require_same_place(image: File, mask: File, size: tuple[int, ...]) -> None:
    """Raises DamagedSample if an image and a mask of this size both have coordinates, and their pixels lie apart."""
    of_mask = place_of(mask)
    of_image = place_of(image) if "transform" in of_mask else {}
    if "transform" not in of_image:
        return
    height, width = size
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    xs, ys, ones = np.reshape(of_mask["transform"][:9], (3, 3)) @ corners
    problem = f"{mask} lies on another grid than its image"
    if of_mask["crs"] and of_image["crs"] and of_mask["crs"] != of_image["crs"]:
        problem += ", in another coordinate system"
        with gdal() as rasterio:
            try:
                xs, ys = rasterio.warp.transform(of_mask["crs"], of_image["crs"], xs, ys)
            except Exception:  # rasterio does not export the classes of GDAL's errors
                raise DamagedSample(problem) from None
    in_image = np.reshape((~of_image["transform"])[:9], (3, 3)) @ np.array([xs, ys, ones])
    distance = np.abs(in_image - corners).max()
    if not distance <= _GRID_TOLERANCE:
        raise DamagedSample(f"{problem}: their corners are up to {distance:,.1f} pixels apart")
