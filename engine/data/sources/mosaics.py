"""Mosaics of Fashion-MNIST: real pictures that have tags, numbers and masks."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from PIL import Image

from ....models.parallel import World, generator_for
from ....models.preprocessing import Preprocessing
from ...config import DataConfig
from ..builtin import Pixels
from ..decode.masks import IGNORED
from ..fields import LabelKind
from ..splits import Splits
from .small_sets import open_torchvision

_CELLS = 4
_FILLED_SHARE = 0.7
_SHOES = (5, 7, 9)
_FAINTEST = 16  # dimmer pixels are the halo around an article, and its mask ignores them


@dataclass(frozen=True)
class Mosaics:
    """Each has 2x2 cells, some of them empty."""

    articles: Pixels
    cells: np.ndarray  # [mosaics, 4]: an article's index, or -1
    kind: LabelKind
    classes: int

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        is_filled = self.cells[index] >= 0
        tiles = self.articles.images[self.cells[index]] * is_filled[:, None, None]
        classes = self.articles.labels[self.cells[index]].astype(np.int16)
        label: Any = None
        if self.kind == "tags":
            label = np.isin(np.arange(self.classes), classes[is_filled])
        elif self.kind == "numbers":
            shoes = np.isin(classes[is_filled], _SHOES).sum()
            label = np.array([is_filled.sum() - shoes, shoes, 100 * (tiles >= _FAINTEST).mean()])
        elif self.kind == "mask":
            label = _joined(np.select([tiles >= _FAINTEST, tiles > 0], [classes[:, None, None] + 1, IGNORED], 0))
        return Image.fromarray(_joined(tiles)), label


def open_mosaics(data: DataConfig, world: World, kind: LabelKind) -> Splits:
    """Training mosaics are made of the training images, and validation mosaics of the test images."""
    fashion = open_torchvision(data.model_copy(update={"source": "fashion_mnist"}), world)

    def mosaics(articles: Any) -> Mosaics:
        generator = generator_for("mosaics")
        cells = generator.permutation(len(articles))[: len(articles) // _CELLS * _CELLS].reshape(-1, _CELLS)
        cells[generator.random(cells.shape) > _FILLED_SHARE] = -1
        return Mosaics(cast(Pixels, articles), cells, kind, len(fashion.classes))

    names = {"numbers": ["clothes and bags", "shoes", "percent covered"], "mask": ["background", *fashion.classes]}
    return replace(
        fashion,
        train=mosaics(fashion.train),
        val=mosaics(fashion.val),
        classes=names.get(kind, fashion.classes),
        preprocessing=Preprocessing((0.2,), (0.32,), 1.0),
    )


def _joined(tiles: np.ndarray) -> np.ndarray:
    return np.block([[tiles[0], tiles[1]], [tiles[2], tiles[3]]])
