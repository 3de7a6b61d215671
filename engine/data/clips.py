"""Clips from video files and .npy volumes."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.errors import InputError
from .images import DamagedSample

_LARGEST_VIDEO = 2**31  # bytes; its packets are held in memory


@dataclass(frozen=True)
class ClipReader:
    """Training takes a random clip and evaluation the central one. A short video repeats its last frame."""

    frames: int
    stride: int
    channels: int
    max_pixels: int
    training: bool

    def read(self, item: Path | np.ndarray) -> Tensor:
        """[frames, channels, height, width], from 0 to 1."""
        try:
            if isinstance(item, np.ndarray):
                frames = self._from_volume(item)
            elif item.suffix.lower() == ".npy":
                frames = self._from_volume(np.load(item, mmap_mode="r", allow_pickle=False))
            else:
                frames = self._from_video(item)
        except InputError:
            raise
        except (OSError, ValueError, EOFError) as error:
            raise DamagedSample(f"{item if isinstance(item, Path) else 'a sample'} cannot be read: {error}") from None
        white = np.iinfo(frames.dtype).max if frames.dtype.kind == "u" else 1
        clip = torch.from_numpy(frames.astype(np.float32) / np.float32(white)).permute(0, 3, 1, 2)
        if clip.shape[1] not in (1, self.channels) and self.channels != 1:
            raise DamagedSample(f"{item} has {clip.shape[1]} channels, and the model takes {self.channels}")
        return clip.mean(1, keepdim=True) if self.channels == 1 else clip.expand(-1, self.channels, -1, -1)

    def _positions(self, length: int, height: int, width: int) -> list[int]:
        if not length * height * width:
            raise ValueError("it has no frames")
        if height * width > self.max_pixels:
            raise ValueError(f"{width}x{height} pixels is past the limit data.max_pixels={self.max_pixels:,}")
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

    def _from_video(self, path: Path) -> np.ndarray:
        try:
            import av
        except ImportError:
            raise InputError("video files need PyAV: install vit2d with its 'video' extra") from None
        if path.stat().st_size > _LARGEST_VIDEO:
            raise ValueError("it is larger than the limit of 2 GiB. Cut it into clips.")
        # A playlist in disguise could otherwise make FFmpeg open other files or addresses.
        options = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo"}
        try:
            with path.open("rb") as file, av.open(file, options=options) as container:
                if not container.streams.video:
                    raise ValueError("it has no video stream")
                stream = container.streams.video[0]
                # MKV and WebM do not record their number of frames. Packets are counted without decoding.
                packets = [packet for packet in container.demux(stream) if packet.size and not packet.is_discard]
                wanted = self._positions(len(packets), stream.height, stream.width)
                start = max((i for i in range(wanted[0] + 1) if _starts_afresh(packets, i)), default=0)
                decoded = (frame for packet in [*packets[start:], None] for frame in stream.decode(packet))
                pictures = {}
                for index, frame in zip(range(start, wanted[-1] + 1), decoded, strict=False):
                    if index in wanted:
                        pictures[index] = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from None
        if wanted[-1] not in pictures:
            raise ValueError("it ends early")
        return np.stack([pictures[index] for index in wanted])


def _starts_afresh(packets: list[Any], index: int) -> bool:
    """Whether decoding can start here and give frame `index` first: no later packet is shown before it."""
    packet = packets[index]
    if not packet.is_keyframe or packet.pts is None:
        return False
    return all(later.pts is not None and later.pts > packet.pts for later in packets[index + 1 : index + 17])
