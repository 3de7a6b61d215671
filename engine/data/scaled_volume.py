"""A volume as a model sees it: at the run's spacing, and on its scale of values."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.errors import InputError
from ...models.preprocessing import Preprocessing
from .decode.extents import Extent
from .decode.files import DamagedSample, File, as_file
from .decode.volumes import Volume, is_volume
from .resampling import Resize

_MOST_RESAMPLING = 100  # beyond that, a header has the wrong unit


class ScaledVolume:
    """Gives the pixels in any box of a NIfTI file, resampled trilinearly."""

    def __init__(self, item: Any, preprocessing: Preprocessing, channels: int, max_pixels: int) -> None:
        assert preprocessing.spacing is not None
        assert preprocessing.orientation is not None
        path = as_file(item)
        if not is_volume(path):
            given = path if isinstance(path, File) else f"a {type(item).__name__}"
            raise InputError(
                f"this model takes volumes as .nii or .nii.gz files, which tell their spacing: not {given}"
            )
        self._volume = Volume(path, preprocessing.orientation, max_pixels)
        if self._volume.channels not in (1, channels):
            raise DamagedSample(
                f"{path} has {self._volume.channels} channels, and the model takes {channels}: see model.in_chans"
            )
        ratios = np.divide(self._volume.spacing, preprocessing.spacing)
        if max(ratios.max(), 1 / ratios.min()) > _MOST_RESAMPLING:
            own, wanted = (
                " x ".join(f"{side:.3g}" for side in one) for one in (self._volume.spacing, preprocessing.spacing)
            )
            raise DamagedSample(
                f"{path} has voxels of {own} mm, which differ from the model's {wanted} by more than the limit of "
                f"{_MOST_RESAMPLING} times"
            )
        self._preprocessing = preprocessing
        self._channels = channels
        self.size = self._volume.size
        self.scaled_size = self._volume.size_at(preprocessing.spacing)

    def read(self, extent: Extent) -> Tensor:
        """Returns floats on the scale of 0 to 1, as [frames, channels, height, width]. `extent` is in scaled voxels."""
        resizes = [Resize(*side) for side in zip(self.size, self.scaled_size, extent, strict=True)]
        values = self._volume.read(tuple(resize.sources for resize in resizes)).astype(np.float32)
        pixels = self._standardised(values) if self._preprocessing.standardises else self._preprocessing.scaled(values)
        for dim, resize in zip((0, 2, 3), resizes, strict=True):
            pixels = resize.linear(pixels, dim, resize.sources.start)
        return pixels.expand(-1, self._channels, -1, -1)

    def central_frames(self, count: int) -> Tensor:
        """Returns so many whole frames from the middle. A thinner volume repeats its last."""
        depth, height, width = self.scaled_size
        start = max(0, depth - count) // 2
        frames = self.read((slice(start, min(depth, start + count)), slice(0, height), slice(0, width)))
        return frames[torch.arange(count).clamp(max=len(frames) - 1)]

    def _standardised(self, values: np.ndarray) -> Tensor:
        """Returns the pixels which normalising turns into the volume's own z-scores."""
        mean, std = self._mean_and_std
        scores = torch.from_numpy((values - mean) / std).nan_to_num(0, 0, 0)
        return (scores * torch.tensor(self._preprocessing.std) + torch.tensor(self._preprocessing.mean)).movedim(3, 1)

    @cached_property
    def _mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        values = np.ma.masked_invalid(self._volume.sampled.astype(np.float64))
        std = values.std(0).filled(0)
        return values.mean(0).filled(0).astype(np.float32), np.where(std > 0, std, 1).astype(np.float32)
