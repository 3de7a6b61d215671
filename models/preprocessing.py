"""How an image becomes a model's input at evaluation. It is stored with the weights."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import ExifTags, Image
from torch import Tensor
from torchvision.transforms import InterpolationMode

from .errors import InputError, some_of

_LARGEST_ENLARGEMENT = 64  # of a thin strip, in areas of the model's input
_EIGHT_BITS = (np.uint8, np.bool_)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preprocessing:
    """Resize to the model's size divided by `crop_pct`, crop the centre, normalise.

    `squash` resizes both sides, where otherwise the shorter side decides. With `border` the longer side does, and the
    rest is filled with the mean colour. timm resizes with Pillow and rounds the crop's corner; transformers resizes
    with torch and rounds it down, and for DINOv3 does so in floating point. `style` follows one of them exactly.

    `value_range` has the values of deep pixels that become 0 and 1, the scale of `mean` and `std`. Without one
    they are refused, unless `assumed_range` has a rule. By `type`, unsigned integers span their type, and others stay
    as they are. By `picture`, integers span 16 bits, and an image's floats span 0 to 255 if any is above 1.

    A model of volumes has a `spacing` in millimetres, along the frames, the height and the width, and the
    `orientation` in which those run. If it `standardises`, each volume is scaled by its own mean and deviation.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875
    interpolation: str = "bicubic"
    squash: bool = False
    style: Literal["timm", "transformers", "transformers_float"] = "timm"
    border: bool = False
    value_range: tuple[float, float] | None = None
    assumed_range: Literal["type", "picture"] | None = None
    spacing: tuple[float, ...] | None = None
    orientation: str | None = None
    standardises: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))
        object.__setattr__(self, "value_range", self.value_range and tuple(self.value_range))
        object.__setattr__(self, "spacing", self.spacing and tuple(self.spacing))

    @property
    def takes_deep_pixels(self) -> bool:
        return self.value_range is not None or self.assumed_range is not None

    def for_channels(self, count: int) -> "Preprocessing":
        """Returns a copy with `count` channels. If that is another number, each gets the average mean and std."""

        def resized(values: tuple[float, ...]) -> tuple[float, ...]:
            return values if len(values) == count else (fmean(values),) * count

        return replace(self, mean=resized(self.mean), std=resized(self.std))

    def resized_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Returns the size before the centre crop, for a model whose input has this `shape`."""
        return int(shape[0] / self.crop_pct + 1e-6), int(shape[1] / self.crop_pct + 1e-6)

    def apply(self, image: Image.Image | np.ndarray | Tensor, shape: tuple[int, int]) -> Tensor:
        """Returns the model's input, of this height and width.

        An array is [height, width] or [height, width, channels], with a file's own values.
        A tensor is [..., channels, height, width], as bytes or as floats from 0 to 1.
        """
        if isinstance(image, Image.Image):
            image = upright(image)
            image = np.asarray(image) if is_deep(image) else with_channels(image, len(self.mean))
        if isinstance(image, np.ndarray):
            image = self.scaled(np.atleast_3d(image))
        return self.normalise(self.fit(image, shape))

    def scaled(self, values: np.ndarray) -> Tensor:
        """Turns [..., height, width, channels] into floats [..., channels, height, width] on the scale of 0 to 1.

        Bytes always span 0 to 255. What is not finite becomes its channel's mean.
        """
        if values.dtype not in _EIGHT_BITS and not self.takes_deep_pixels:
            raise InputError(
                f"an image has {values.dtype.name} pixels, and the model records no range for their values. Give it "
                "as uint8, or name the values of black and white in data.value_range, such as [0, 4095] for 12 bits: "
                "with --set, or in a Predictor's overrides."
            )
        low, high, clips = self._range_of(values)
        floats = torch.from_numpy(values.astype(np.result_type(values.dtype, np.float32).newbyteorder("=")))
        is_finite = floats.isfinite() if values.dtype.kind == "f" else None
        pixels = floats.sub_(low).div_(high - low)
        pixels = (pixels.clamp_(0, 1) if clips else pixels).float()
        if is_finite is not None:
            pixels = torch.where(is_finite, pixels, torch.tensor(self.for_channels(values.shape[-1]).mean))
        return pixels.movedim(-1, -3)

    def _range_of(self, values: np.ndarray) -> tuple[float, float, bool]:
        """Returns the values that become 0 and 1, and whether those beyond them are clipped."""
        if values.dtype not in _EIGHT_BITS:
            if self.value_range is not None:
                return *self.value_range, True
            if self.assumed_range == "picture":
                if values.dtype.kind != "f":
                    return 0.0, 65535.0, True
                return 0.0, 1.0 if values.max() <= 1 else 255.0, True
        return 0.0, float(np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1), False

    def fit(self, image: Image.Image | Tensor, shape: tuple[int, int]) -> Image.Image | Tensor:
        """Resizes the image, and crops or pads it to `shape`."""
        if self.style != "timm" and isinstance(image, Image.Image):
            image = vision.pil_to_tensor(image)
        if self.style == "transformers_float":
            image = vision.to_dtype(image, torch.float32, scale=True)
        old = vision.get_size(image)
        size = self._size_for(old, shape)
        if math.prod(size) > max(_LARGEST_ENLARGEMENT * math.prod(shape), math.prod(old)):
            # A thin strip would fill gigabytes, nearly all to be cropped away. So crop it to four inputs' length first.
            kept = [min(old[axis], math.ceil(old[axis] * 4 * shape[axis] / size[axis])) for axis in (0, 1)]
            size = [max(1, round(size[axis] * kept[axis] / old[axis])) for axis in (0, 1)]
            image = vision.center_crop(image, kept)
        image = vision.resize(image, size, self.resampling(image), antialias=True)
        if size[0] < shape[0] or size[1] < shape[1]:
            image = self._padded(image, max(0, shape[0] - size[0]), max(0, shape[1] - size[1]))
        height, width = vision.get_size(image)
        to_pixel = round if self.style == "timm" else int
        return vision.crop(image, to_pixel((height - shape[0]) / 2), to_pixel((width - shape[1]) / 2), *shape)

    def resampling(self, image: Image.Image | Tensor) -> InterpolationMode:
        """Returns the filter to resize with. On a tensor, bicubic stands in for those that only Pillow has."""
        is_pillows_own = self.interpolation in ("lanczos", "box", "hamming") and self.style == "timm"
        return InterpolationMode("bicubic" if is_pillows_own and isinstance(image, Tensor) else self.interpolation)

    def _size_for(self, old: list[int], shape: tuple[int, int]) -> list[int]:
        """Returns the size to which an image of size `old` is resized, before it is cropped or padded."""
        height, width = self.resized_shape(shape)
        if self.squash:
            return [height, width]
        if self.border or (self.style == "timm" and height != width):
            ratios = (old[0] / height, old[1] / width)
            ratio = max(ratios) if self.border else min(ratios)
            return [max(1, round(side / ratio)) for side in old]
        if height * old[1] >= width * old[0]:
            return [height, max(width, int(height * old[1] / old[0]))]
        return [max(height, int(width * old[0] / old[1])), width]

    def _padded(self, image: Image.Image | Tensor, rows: int, columns: int) -> Image.Image | Tensor:
        fill = [mean if self.border else 0.0 for mean in self.mean]
        if isinstance(image, Image.Image) or not image.is_floating_point():
            fill = [round(255 * value) for value in fill]
        return vision.pad(image, [columns // 2, rows // 2, columns - columns // 2, rows - rows // 2], fill)

    def normalise(self, image: Image.Image | Tensor) -> Tensor:
        """Returns (pixels - mean) / std in float32, where bytes are first divided by 255."""
        pixels = vision.pil_to_tensor(image) if isinstance(image, Image.Image) else image
        pixels = pixels.float() if pixels.is_floating_point() else pixels / 255
        return (pixels - pixels.new_tensor(self.mean)[:, None, None]) / pixels.new_tensor(self.std)[:, None, None]

    def to_rgb_bytes(self, inputs: Tensor) -> np.ndarray:
        """Returns one sample's input as RGB bytes [height, width, 3].

        A clip shows its middle frame. Unless there are three channels, the first is shown in grey.
        """
        frame = inputs[:, inputs.shape[1] // 2] if inputs.ndim == 4 else inputs
        pixels = frame.permute(1, 2, 0) * torch.tensor(self.std) + torch.tensor(self.mean)
        pixels = pixels if pixels.shape[2] == 3 else pixels[..., :1].expand(-1, -1, 3)
        return (255 * pixels.nan_to_num().clamp(0, 1)).round().to(torch.uint8).contiguous().numpy()

    def __str__(self) -> str:
        mean = some_of([f"{value:.3g}" for value in self.mean], 4)
        std = some_of([f"{value:.3g}" for value in self.std], 4)
        manner = ""
        if self.border:
            manner = "; padded to a border"
        elif self.squash:
            manner = "; squashed"
        values = "values from {:g} to {:g}; ".format(*self.value_range) if self.value_range else ""
        if self.spacing is not None:
            spacing = " x ".join(f"{side:.3g}" for side in self.spacing)
            scale = "each volume standardised" if self.standardises else f"{values}mean {mean}; deviation {std}"
            return f"{scale}; voxels of {spacing} mm; orientation {self.orientation}"
        return f"{values}mean {mean}; deviation {std}; {self.interpolation}; crop {self.crop_pct:.3g}{manner}"


def upright(image: Image.Image) -> Image.Image:
    """Returns the image turned by its EXIF orientation, as a viewer shows it.

    Pillow's `exif_transpose` also writes the other tags again, and fails on a mistyped one.
    """
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation not in _UPRIGHT:
        return image
    turned = image.transpose(_UPRIGHT[orientation])
    turned.info = {name: value for name, value in turned.info.items() if name == "transparency"}
    return turned


def is_deep(image: Image.Image) -> bool:
    """Returns whether its pixels have more than 8 bits."""
    return image.mode.startswith("I") or image.mode == "F"


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    """Converts an 8-bit image to grey or RGB, with anything transparent laid on white."""
    if channels not in (1, 3):
        raise InputError(f"a PIL image has 1 or 3 channels. For in_chans={channels}, give an array.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)
