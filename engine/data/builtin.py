"""The bundled digits, and where other data is cached."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ...models.preprocessing import Preprocessing
from .splits import Labelled, Splits, hold_out

DIGIT_NAMES = [str(digit) for digit in range(10)]
CLASS_COUNTS = {"digits": 10, "mnist": 10, "fashion_mnist": 10, "cifar10": 10, "cifar100": 100}


@dataclass(frozen=True)
class Pixels(Labelled):
    images: np.ndarray  # bytes, [samples, height, width] or [samples, height, width, 3]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.images[index]), int(self.labels[index])


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vit2d")
    return Path(os.environ.get("VIT2D_CACHE") or usual)


def all_digits() -> Pixels:
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",")
    return Pixels((table[:, :64] * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8), table[:, 64].astype(int))


def open_digits() -> Splits:
    digits = all_digits()
    return Splits(*hold_out(digits, digits.labels, 0.2), DIGIT_NAMES, Preprocessing((0.305,), (0.376,), 1.0))
