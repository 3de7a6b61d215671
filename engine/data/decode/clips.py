"""Reads clips from video files and .npy volumes."""

import random
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ....models.errors import InputError
from ....models.preprocessing import Preprocessing
from .files import DamagedSample, File, check_size
from .rasters import NPY_MARK, load_npy
from .videos import read_frames, require_pyav


@dataclass(frozen=True)
class ClipReader:
    """Reads a random clip in training, and the central one otherwise. A short video repeats its last frame."""

    frames: int
    stride: int
    channels: int
    max_pixels: int
    training: bool
    preprocessing: Preprocessing = field(default_factory=Preprocessing)

    def read(self, item: File | np.ndarray) -> Tensor:
        """Returns floats from 0 to 1, as [frames, channels, height, width]."""
        clip = self.preprocessing.scaled(self.stored_values(item))
        return clip.mean(1, keepdim=True) if self.channels == 1 else clip.expand(-1, self.channels, -1, -1)

    def stored_values(self, item: File | np.ndarray) -> np.ndarray:
        """Returns the stored values, as [frames, height, width, bands]."""
        name = "a sample" if isinstance(item, np.ndarray) else item
        try:
            frames = self._from_volume(item) if isinstance(item, np.ndarray) else self._from_file(item)
        except InputError:
            raise
        except (OSError, ValueError, EOFError) as error:
            raise DamagedSample(f"{name} cannot be read: {error}") from None
        if frames.shape[3] not in (1, self.channels) and self.channels != 1:
            raise DamagedSample(f"{name} has {frames.shape[3]} channels, and the model takes {self.channels}")
        return frames

    def _from_file(self, file: File) -> np.ndarray:
        with file.open("rb") as stream:
            is_volume = stream.read(len(NPY_MARK)) == NPY_MARK or file.suffix.lower() == ".npy"
            stream.seek(0)
            if is_volume:
                return self._from_volume(load_npy(stream))
            require_pyav()
            return read_frames(stream, self._positions, self.max_pixels)

    def _positions(self, length: int, height: int, width: int) -> list[int]:
        """Returns the indices of the clip's frames in a video of `length` frames."""
        if not length * height * width:
            raise ValueError("it has no frames")
        check_size(height, width, self.max_pixels)
        slack = max(0, length - 1 - (self.frames - 1) * self.stride)
        start = random.randint(0, slack) if self.training else slack // 2
        return [min(start + index * self.stride, length - 1) for index in range(self.frames)]

    def _from_volume(self, volume: np.ndarray) -> np.ndarray:
        if volume.ndim == 3:
            volume = volume[..., None]
        if volume.ndim != 4 or volume.shape[3] > max(4, self.channels) or volume.dtype.kind not in "biuf":
            raise ValueError(
                f"expected numbers as [frames, height, width] or [..., channels], not {list(volume.shape)}"
            )
        return volume[self._positions(*volume.shape[:3])]
