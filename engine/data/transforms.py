"""The one pipeline from a sample's image to the model's input. Dense targets are cropped and flipped with the image."""

import random
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torchvision import transforms

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.preprocessing import Preprocessing, is_deep, with_channels
from ..config import AugmentConfig, DataConfig
from .augment import colour_steps
from .decode.clips import ClipReader
from .decode.decoder import Decoder, Picture, Region, is_finished
from .decode.files import File, as_file
from .decode.images import Box, Size
from .dense import Aligned, dense_targets, stray_maps, with_dense_targets
from .device_policy import runs_on_device
from .scaled_volume import ScaledVolume
from .splits import Sample

# How an image of another size reaches the model's: as the preprocessing says; at its own scale, as one window of it;
# or with both sides resized.
Fit = Literal["crop", "windows", "resize"]
_ASPECT_RATIOS = [3 / 4, 4 / 3]


class ImageTransform:
    """Decodes, augments and normalises a sample's `image`, and moves each `tv_tensors.Mask` of the sample with it.

    With `augment` it draws from the global generators, which the caller seeds. All frames of a clip change alike.
    With `as_bytes` it gives uint8 pixels, and leaves normalising and most auto-augment policies to the device.
    With `erases` it also does the random erasing, which is otherwise left to the device.
    """

    def __init__(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        data: DataConfig,
        augment: AugmentConfig | None = None,
        as_bytes: bool = False,
        fit: Fit = "crop",
        erases: bool = False,
    ) -> None:
        self.architecture = architecture
        self.preprocessing = preprocessing
        self.augment = augment
        self.as_bytes = as_bytes
        self.fit = fit
        self.erases = erases
        self._whole_fit = data.fit if data.fit in ("squash", "pad") else None
        self.shape = architecture.image_shape
        self.window_shape = architecture.sample_shape[1:]  # with a volume's frames
        self.takes_volumes = preprocessing.spacing is not None
        self.decoder = Decoder(architecture.in_chans, preprocessing, data.max_pixels, as_bytes)
        self._clips = None
        if architecture.num_frames:
            self._clips = ClipReader(
                architecture.num_frames,
                data.frame_stride,
                architecture.in_chans,
                data.max_pixels,
                augment is not None,
                preprocessing,
            )
        # timm's style resizes with Pillow, and so keeps the PIL image that the colour steps need.
        self._resizing = preprocessing if augment is None else replace(preprocessing, style="timm")
        self._colour_steps = colour_steps(architecture, preprocessing, augment or AugmentConfig())
        if as_bytes and augment is not None and runs_on_device(architecture, preprocessing, augment):
            self._colour_steps = []
        if fit != "crop":
            self._refuse_auto_augment()

    def __call__(self, sample: Sample) -> Sample:
        image = sample["image"]
        targets = dense_targets(sample)
        if is_finished(image) and self.fit == "crop":
            self._check_tensor(image)
            return with_dense_targets(sample, targets) | {"image": image.float()}
        if self.fit == "crop" and not targets:
            self._refuse_stray_maps(sample)
            aligned = self._fitted_image(image)
        else:
            self._refuse_auto_augment()
            self._refuse_stray_maps(sample)
            aligned = self._fitted(self.aligned(sample), is_window=isinstance(image, Aligned))
        if self.augment is not None:
            aligned = self._shifted_and_flipped(aligned, self.augment)
        return with_dense_targets(sample, aligned.targets) | {"image": self._as_input(aligned)}

    def aligned(self, sample: Sample) -> Aligned:
        """Returns the sample's whole image, decoded, with its dense targets."""
        image = sample["image"]
        targets = dense_targets(sample)
        if isinstance(image, Aligned):
            return replace(image, targets=targets)
        self.check_channels(image)
        pixels = image.float() if is_finished(image) else self.decode(image)
        self.check_targets(sample, tuple(vision.get_size(pixels)))
        return Aligned(pixels, targets, is_normalised=is_finished(image))

    def check_channels(self, image: Any) -> None:
        """Refuses a Dataset's float tensor that is no image for this model."""
        channels = self.decoder.channels
        if is_finished(image) and (image.ndim != 3 or len(image) != channels):
            raise InputError(f"the Dataset gives tensors {list(image.shape)}; the model takes {channels} channels")

    def check_targets(self, sample: Sample, size: tuple[int, ...]) -> None:
        """Refuses dense targets of another size than their image's."""
        for target in dense_targets(sample):
            if target.shape[-2:] != size:
                sizes = f"is {size[1]}x{size[0]}, and its mask is {target.shape[-1]}x{target.shape[-2]}"
                if isinstance(sample["image"], File):
                    raise InputError(f"{sample['image']} {sizes}")
                raise InputError(f"an image of the Dataset {sizes}. `vit2d data --check` names the sample.")

    def open_volume(self, image: Any) -> ScaledVolume:
        return ScaledVolume(image, self.preprocessing, self.decoder.channels, self.decoder.max_pixels)

    def decode(self, image: Any, region: Region | None = None) -> Picture:
        """Returns the pixels of an image or a clip, or those of one region of it."""
        if isinstance(image, Aligned):
            return image.image
        if self._clips is None:
            return self.decoder.decode(image, region)
        if self.takes_volumes:
            return self.open_volume(image).central_frames(self.window_shape[0])
        if isinstance(image, Image.Image):  # a clip of one frame
            image = np.asarray(image if is_deep(image) else with_channels(image, self.architecture.in_chans))[None]
        if isinstance(image, Tensor):
            image = image.permute(1, 2, 3, 0).numpy()
        clip = self._clips.read(as_file(image))  # [frames, channels, height, width]
        if region is None:
            return clip
        choose_box, _ = region
        return vision.crop(clip, *choose_box((clip.shape[2], clip.shape[3])))

    def _fitted_image(self, image: Any) -> Aligned:
        """Brings an image without dense targets to the model's size. Training decodes no more of it than it needs."""
        augment = self.augment
        if augment is None:
            return Aligned(self._resizing.fit(self.decode(image), self.shape))
        if augment.crop == "resized":
            crop = self.decode(image, (self._random_box, self.shape))
            if self._whole_fit == "pad":
                return Aligned(replace(self._resizing, crop_pct=1.0).fit(crop, self.shape))
            return Aligned(self._resized_quickly(crop))
        longest = max(self.preprocessing.resized_shape(self.shape))
        whole = self.decode(image, (lambda size: (0, 0, *size), (longest, longest)))
        return Aligned(self._resizing.fit(whole, self.shape))

    def _fitted(self, aligned: Aligned, is_window: bool) -> Aligned:
        """Brings a decoded image and its dense targets to the model's size."""
        if self.fit == "windows" and not is_window:
            top, left = self._window_corner(aligned.size)
            aligned = aligned.cropped(top, left, *self.shape)
        if self.augment is not None and self.augment.crop == "resized":
            aligned = aligned.cropped(*self._random_box(aligned.size))
            if self._whole_fit == "pad":
                return aligned.fitted(replace(self._resizing, crop_pct=1.0), self.shape)
        elif self.fit == "crop":
            return aligned.fitted(self._resizing, self.shape)
        return aligned.resized(self.shape, self.preprocessing.resampling(aligned.image))

    def _random_box(self, size: Size) -> Box:
        """Returns a random resized crop. It is about square, or about the image's own shape if all of that is shown."""
        assert self.augment is not None
        aspect = size[1] / size[0] if self._whole_fit else 1
        ratios = [aspect * ratio for ratio in _ASPECT_RATIOS]
        return transforms.RandomResizedCrop.get_params(torch.empty(0, *size), list(self.augment.scale), ratios)

    def _window_corner(self, size: Size) -> list[int]:
        """Returns a random corner in training. An image that is smaller than the window lies anywhere within it."""
        if self.augment is None:
            return [0, 0]
        slack = [side - length for side, length in zip(size, self.shape, strict=True)]
        return [random.randint(min(0, free), max(0, free)) for free in slack]

    def _shifted_and_flipped(self, aligned: Aligned, augment: AugmentConfig) -> Aligned:
        if augment.crop == "padded" and augment.padding:
            top = int(torch.randint(2 * augment.padding + 1, (1,))) - augment.padding
            left = int(torch.randint(2 * augment.padding + 1, (1,))) - augment.padding
            aligned = aligned.cropped(top, left, *self.shape)
        if augment.hflip and torch.rand(1) < augment.hflip:
            aligned = aligned.mapped(vision.horizontal_flip)
        if random.random() < augment.vflip:
            aligned = aligned.mapped(vision.vertical_flip)
        if augment.quarter_turns:
            aligned = aligned.rotated(random.randrange(4))
        return aligned

    def _resized_quickly(self, image: Picture) -> Picture:
        height, width = self.shape
        resampling = self.preprocessing.resampling(image)
        if isinstance(image, Tensor) or image.mode != "RGB" or resampling.value not in ("bilinear", "bicubic"):
            return vision.resize(image, [height, width], resampling, antialias=True)
        # torch has Pillow's filters with vector instructions. Both keep four bytes a pixel, so nothing is rearranged.
        pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
        pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
        pixels = torch.nn.functional.interpolate(pixels, (height, width), mode=resampling.value, antialias=True)
        if self.as_bytes and not self._colour_steps:
            return torch.from_numpy(np.ascontiguousarray(pixels.numpy()[0, :3]))
        return Image.frombytes("RGB", (width, height), pixels.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX")

    def _as_input(self, aligned: Aligned) -> Tensor:
        image = aligned.image
        if aligned.is_normalised and isinstance(image, Tensor):
            return image
        for step in self._colour_steps:
            image = step(image)
        if self.as_bytes:
            return vision.pil_to_tensor(image) if isinstance(image, Image.Image) else image
        inputs = self.preprocessing.normalise(image)
        if self.erases and self.augment is not None and self.augment.random_erasing:
            inputs = RandomErasing(self.augment.random_erasing, mode="pixel", device="cpu")(inputs)
        return inputs.transpose(0, 1) if self._clips else inputs

    def _check_tensor(self, image: Tensor) -> None:
        wanted = self.architecture.sample_shape
        if tuple(image.shape) != wanted:
            raise InputError(f"the Dataset gives tensors {list(image.shape)}; the model takes {list(wanted)}")

    def _refuse_auto_augment(self) -> None:
        if self.augment is not None and self.augment.auto_augment:
            raise InputError("augment.auto_augment moves an image's pixels and not its mask's: leave it out")

    def _refuse_stray_maps(self, sample: Sample) -> None:
        """Refuses a target that seems to belong to the image's pixels, if they move and it would stay behind."""
        if self._clips is not None or isinstance(sample["image"], Aligned):
            return
        for description, size in stray_maps(sample, self.decoder.size):
            if self._moves_pixels(size):
                raise InputError(
                    f"{description} looks like a map of its image, and would stay as it is while the image is cropped "
                    "or flipped. Give it as torchvision.tv_tensors.Mask, and it moves with the image. If it is no such "
                    "map, flatten it."
                )

    def _moves_pixels(self, size: Size) -> bool:
        """Returns whether an image of this size may be changed by more than a resize."""
        augment = self.augment or AugmentConfig()
        if augment.crop != "none" or augment.hflip or augment.vflip or augment.quarter_turns or augment.auto_augment:
            return True
        if self.fit != "crop":
            return self.fit == "windows" and size != self.shape
        keeps_aspect = size[0] * self.shape[1] == size[1] * self.shape[0]
        return self.preprocessing.resized_shape(self.shape) != self.shape or not (
            keeps_aspect or self.preprocessing.squash
        )


def fits_in_bytes(architecture: Architecture, preprocessing: Preprocessing, training: bool) -> bool:
    """Returns whether uint8 pixels can be sent to the device, with no loss, in place of normalised floats."""
    if preprocessing.takes_deep_pixels or architecture.in_chans not in (1, 3) or architecture.num_frames:
        return False
    return training or preprocessing.style != "transformers_float"
