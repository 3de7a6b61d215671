"""How an image becomes a model's input at evaluation. It travels with the weights."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode


@dataclass(frozen=True)
class Preprocessing:
    """Resize to the model's size divided by `crop_pct`, crop the centre, normalise.

    `squash` resizes both sides, where otherwise the shorter side decides. timm resizes with Pillow and rounds the
    crop's corner; transformers resizes with torch and rounds it down. `style` follows one of them exactly.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_pct: float = 0.875
    interpolation: str = "bicubic"
    squash: bool = False
    style: Literal["timm", "transformers"] = "timm"

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))

    def for_channels(self, count: int) -> "Preprocessing":
        mean, std = (values if len(values) == count else (fmean(values),) * count for values in (self.mean, self.std))
        return replace(self, mean=mean, std=std)

    def resized_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        return int(shape[0] / self.crop_pct + 1e-6), int(shape[1] / self.crop_pct + 1e-6)

    def apply(self, image: Image.Image | Tensor, shape: tuple[int, int]) -> Tensor:
        """A tensor is [..., channels, height, width], as bytes or as floats from 0 to 1."""
        return self.normalise(self.fit(image, shape))

    def fit(self, image: Image.Image | Tensor, shape: tuple[int, int]) -> Image.Image | Tensor:
        if self.style == "transformers" and isinstance(image, Image.Image):
            image = vision.pil_to_tensor(image)
        height, width = self.resized_shape(shape)
        if not self.squash:
            old_height, old_width = vision.get_size(image)
            if height * old_width >= width * old_height:
                width = max(width, int(height * old_width / old_height))
            else:
                height = max(height, int(width * old_height / old_width))
        image = vision.resize(image, [height, width], InterpolationMode(self.interpolation), antialias=True)
        halve = round if self.style == "timm" else int
        return vision.crop(image, halve((height - shape[0]) / 2), halve((width - shape[1]) / 2), *shape)

    def normalise(self, image: Image.Image | Tensor) -> Tensor:
        pixels = vision.pil_to_tensor(image) if isinstance(image, Image.Image) else image
        pixels = pixels.float() if pixels.is_floating_point() else pixels / 255
        return (pixels - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.std)[:, None, None]

    def as_picture(self, inputs: Tensor) -> np.ndarray:
        """One sample's input as bytes [height, width, 3]: of a clip its middle frame, and of odd channels the first."""
        frame = inputs[:, inputs.shape[1] // 2] if inputs.ndim == 4 else inputs
        pixels = frame.permute(1, 2, 0) * torch.tensor(self.std) + torch.tensor(self.mean)
        pixels = pixels if pixels.shape[2] == 3 else pixels[..., :1].expand(-1, -1, 3)
        return (255 * pixels.nan_to_num().clamp(0, 1)).round().to(torch.uint8).contiguous().numpy()

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        return f"mean {mean}; deviation {std}; {self.interpolation}; crop {self.crop_pct:.3g}"
