"""From what a source gives to the model's input."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image
from torch import Tensor
from torchvision import transforms

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.preprocessing import Preprocessing, is_deep, with_channels
from ..config import AugmentConfig, DataConfig
from .augment import Turn, colour_steps
from .decode.clips import ClipReader
from .decode.decoder import Decoder, Picture, Region, is_finished
from .decode.files import as_file
from .decode.images import Box, Size

_ASPECTS = [3 / 4, 4 / 3]


class Transform:
    """With `augment`, draws from the global generators, which the caller seeds. All frames of a clip change alike.

    It gives normalised floats, or with `as_bytes` the bytes that the device is to normalise.
    """

    def __init__(
        self,
        model: Architecture,
        preprocessing: Preprocessing,
        data: DataConfig,
        augment: AugmentConfig | None = None,
        as_bytes: bool = False,
    ) -> None:
        self._model, self._preprocessing, self._augment, self._as_bytes = model, preprocessing, augment, as_bytes
        self._decoder = Decoder(model.in_chans, preprocessing, data.max_pixels, as_bytes)
        self._clips = None
        if model.num_frames:
            self._clips = ClipReader(
                model.num_frames, data.frame_stride, model.in_chans, data.max_pixels, bool(augment), preprocessing
            )
        elif data.source == "video":
            raise InputError("data.source video needs a video model: set model.num_frames")
        self._with_pillow = replace(preprocessing, style="timm")  # which keeps a PIL image
        self._colour_steps = colour_steps(model, preprocessing, augment or AugmentConfig())

    def __call__(self, item: Any) -> Tensor:
        if is_finished(item):
            if tuple(item.shape) != self._model.sample_shape:
                raise InputError(
                    f"the Dataset gives tensors {list(item.shape)}; the model takes {list(self._model.sample_shape)}"
                )
            return item.float()
        if self._augment is None:
            picture = self._preprocessing.fit(self._decode(item, None), self._model.image_shape)
        else:
            picture = self._augmented(item, self._augment)
        sample = as_input(picture, self._preprocessing, self._as_bytes)
        return sample.transpose(0, 1) if self._clips else sample

    def _augmented(self, item: Any, augment: AugmentConfig) -> Picture:
        shape = self._model.image_shape
        if augment.crop == "resized":
            picture = self._resized(self._decode(item, (lambda size: random_box(size, augment), shape)))
        else:
            longest = max(self._preprocessing.resized_shape(shape))
            picture = self._with_pillow.fit(self._decode(item, (lambda size: (0, 0, *size), (longest, longest))), shape)
        if augment.crop == "padded":
            picture = transforms.RandomCrop(shape, augment.padding)(picture)
        is_mirrored = bool(augment.hflip and torch.rand(1) < augment.hflip)
        picture = Turn.draw(augment, is_mirrored)(picture)
        for step in self._colour_steps:
            picture = step(picture)
        return picture

    def _decode(self, item: Any, region: Region | None) -> Picture:
        if self._clips is None:
            return self._decoder.decode(item, region)
        if isinstance(item, Image.Image):  # a still clip
            item = np.asarray(item if is_deep(item) else with_channels(item, self._model.in_chans))[None]
        clip = self._clips.read(item.permute(1, 2, 3, 0).numpy() if isinstance(item, Tensor) else as_file(item))
        return vision.crop(clip, *region[0]((clip.shape[2], clip.shape[3]))) if region else clip

    def _resized(self, picture: Picture) -> Picture:
        (height, width), resampling = self._model.image_shape, self._preprocessing.resampling(picture)
        if isinstance(picture, Tensor) or picture.mode != "RGB" or resampling.value not in ("bilinear", "bicubic"):
            return vision.resize(picture, [height, width], resampling, antialias=True)
        # torch has Pillow's filters with vector instructions. Both keep four bytes a pixel, so nothing is rearranged.
        pixels = torch.frombuffer(bytearray(picture.tobytes("raw", "RGBX")), dtype=torch.uint8)
        pixels = pixels.view(1, picture.height, picture.width, 4).permute(0, 3, 1, 2)
        pixels = torch.nn.functional.interpolate(pixels, (height, width), mode=resampling.value, antialias=True)
        return Image.frombytes("RGB", (width, height), pixels.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX")


def random_box(size: Size, augment: AugmentConfig) -> Box:
    return transforms.RandomResizedCrop.get_params(torch.empty(0, *size), list(augment.scale), _ASPECTS)


def as_input(picture: Picture, preprocessing: Preprocessing, as_bytes: bool) -> Tensor:
    if not as_bytes:
        return preprocessing.normalise(picture)
    return vision.pil_to_tensor(picture) if isinstance(picture, Image.Image) else picture


def can_travel_as_bytes(model: Architecture, preprocessing: Preprocessing, training: bool) -> bool:
    is_resized_as_floats = bool(model.num_frames) or (preprocessing.style == "transformers_float" and not training)
    return not preprocessing.takes_deep_pixels and model.in_chans in (1, 3) and not is_resized_as_floats
