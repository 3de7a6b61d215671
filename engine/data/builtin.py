"""The digits that come with vit2d."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class DigitDataset:
    """A Dataset of (image, label) pairs."""

    images: np.ndarray  # bytes, [samples, 8, 8]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.images[index]), int(self.labels[index])


def all_digits() -> DigitDataset:
    """Returns all 1,797 digits."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")
    images = (table[:, :64] * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8)
    return DigitDataset(images, table[:, 64].astype(int))
