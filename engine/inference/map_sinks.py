"""Where the parts of a predicted map go: into an array, or into a file of the kind that its input is."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...models import InputError
from ...models.atomic import replacing
from ..build import TaskModel
from ..data import IGNORED, Extent, ImageBoxes, Shape, Volume, box, gdal_tags, place_of, whole
from .predicting import Record
from .tiff_writer import TiffWriter, narrowest


class MapSink(Protocol):
    """Takes each pixel of one input once, in any order."""

    def write(self, extent: Extent, values: np.ndarray) -> None: ...

    def finish(self) -> Record: ...

    def discard(self) -> None: ...


class ArraySink:
    """Joins the parts in memory, and hands the whole map to `on_finish`."""

    def __init__(self, size: Shape, on_finish: Callable[[np.ndarray], Record]) -> None:
        self._size = size
        self._on_finish = on_finish
        self._values: np.ndarray | None = None

    def write(self, extent: Extent, values: np.ndarray) -> None:
        if self._values is None:
            is_mask = values.ndim == len(extent)
            self._values = np.empty((*values.shape[: -len(extent)], *self._size), np.int16 if is_mask else values.dtype)
        self._values[box(extent)] = values

    def finish(self) -> Record:
        assert self._values is not None
        return self._on_finish(self._values)

    def discard(self) -> None:
        self._values = None


def record_sink(task_model: TaskModel, path: Path | None, size: Shape) -> MapSink:
    """Returns a sink whose record is a `Predictor`'s result. `path` is None for an image in memory."""
    has_numbers = task_model.fields.main.has_units

    def record(values: np.ndarray) -> Record:
        assert task_model.masks is not None
        if path is not None and len(size) == 3:
            stored = _as_stored(_volume(task_model, path), values)
            return {"values": np.moveaxis(stored, 3, 0)} if has_numbers else {"mask": stored}
        if path is not None and (has_numbers or place_of(path)):
            missing = _boxes(task_model, path).missing(whole(size))
            if missing is not None:
                values[..., missing] = np.nan if has_numbers else IGNORED
        return {"values": values} if has_numbers else {"mask": values, "picture": task_model.masks.encode(values)}

    return ArraySink(size, record)


class MapFolder:
    """Opens a sink for each input that writes its file: NIfTI for a volume, TIFF where that is needed, or else PNG."""

    def __init__(self, task_model: TaskModel, folder: Path) -> None:
        self._task_model = task_model
        self._folder = folder
        self._sources: dict[Path, Path] = {}

    def sink(self, source: Path, name: Path, size: Shape) -> MapSink:
        """`name` is the input's path below the folder in which it was found."""
        task_model = self._task_model
        coding = task_model.masks
        assert coding is not None
        if len(size) == 3:
            path = self._claim(source, name)
            return ArraySink(size, lambda values: self._write_volume(source, path, values))
        place = place_of(source)
        if place or task_model.fields.main.has_units or math.prod(size) > task_model.config.data.max_pixels:
            is_tiff = name.suffix.lower() in (".tif", ".tiff")
            path = self._claim(source, name if is_tiff else name.with_suffix(".tif"))
            shape, tags = gdal_tags(source) if place else (size, {})
            if shape != size:
                raise InputError(f"{source} has both coordinates and a tag that turns it, which GDAL does not follow")
            kept = {name: tags[name] for name in tags.keys() & {"AREA_OR_POINT"}}
            return TiffWriter(path, size, coding, task_model.names, place, kept, _boxes(task_model, source))
        path = self._claim(source, name.with_suffix(".png"))

        def write_png(classes: np.ndarray) -> Record:
            with replacing(path) as partial:
                coding.encode(classes).save(partial, "PNG")
            return {}

        return ArraySink(size, write_png)

    def _claim(self, source: Path, name: Path) -> Path:
        path = self._folder / name
        if self._sources.setdefault(path, source) != source:
            raise InputError(f"{self._sources[path]} and {source} would both be written to {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write_volume(self, source: Path, path: Path, values: np.ndarray) -> Record:
        coding = self._task_model.masks
        assert coding is not None
        volume = _volume(self._task_model, source)
        stored = _as_stored(volume, values)
        if coding.values:
            stored = narrowest(coding.values)[stored]
        else:
            stored = stored[..., 0] if stored.shape[3] == 1 else stored
            stored = stored.astype(np.float32)
        with replacing(path) as partial:
            partial.write_bytes(volume.encode(stored))
        return {}


def _boxes(task_model: TaskModel, path: Path) -> ImageBoxes:
    return ImageBoxes(path, task_model.setup.image_transform(False).decoder)


def _volume(task_model: TaskModel, path: Path) -> Volume:
    assert task_model.preprocessing.orientation is not None
    return Volume(path, task_model.preprocessing.orientation, task_model.config.data.max_pixels)


def _as_stored(volume: Volume, values: np.ndarray) -> Any:
    """Returns a map along the file's own axes, with any numbers last."""
    return np.ascontiguousarray(volume.as_stored(values if values.ndim == 3 else np.moveaxis(values, 0, 3)))
