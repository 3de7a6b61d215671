"""The source `fashion_mosaics`: Fashion-MNIST's articles in 2x2 cells, which gives them tags, numbers and masks."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ....models.parallel import generator_for
from ....models.preprocessing import Preprocessing
from ...config import Config
from ..decode.mask_files import IGNORED
from ..splits import ImageArray, Sample, Splits
from .small_sets import FashionMnist
from .source import Request, Source

_CELLS = 4
_FILLED_SHARE = 0.7
_SHOES = (5, 7, 9)
_FAINTEST = 16  # dimmer pixels are the halo around an article, and its mask ignores them


class FashionMosaics(Source):
    """Makes training mosaics of the training images, and validation mosaics of the test images."""

    fields = ("tags", "numbers", "mask")
    may_have_deep_pixels = False
    _articles = FashionMnist("fashion_mnist")

    def open(self, request: Request) -> Splits:
        fashion = self._articles.load(request)
        field = request.fields.main.name
        names = fashion.classes
        if field == "numbers":
            names = ["clothes and bags", "shoes", "percent covered"]
        elif field == "mask":
            names = ["background", *fashion.classes]
        train = Mosaics(fashion.train, _draw_cells(len(fashion.train)), field, len(fashion.classes))
        val = Mosaics(fashion.test, _draw_cells(len(fashion.test)), field, len(fashion.classes))
        return Splits(train, val, names, Preprocessing((0.2,), (0.32,), 1.0))

    def ignores_paths(self, config: Config) -> bool:
        return self._articles.ignores_paths(config)


@dataclass(frozen=True)
class Mosaics:
    """Images of 2x2 cells, some of them empty."""

    articles: ImageArray
    cells: np.ndarray  # [mosaics, 4]: an article's index, or -1
    field: str
    class_count: int

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> Sample:
        cells = self.cells[index]
        is_filled = cells >= 0
        tiles = self.articles.images[cells] * is_filled[:, None, None]
        classes = self.articles.labels[cells].astype(np.int16)
        sample: Sample = {"image": Image.fromarray(_join_tiles(tiles))}
        if self.field == "tags":
            sample["tags"] = np.isin(np.arange(self.class_count), classes[is_filled])
        elif self.field == "numbers":
            shoes = np.isin(classes[is_filled], _SHOES).sum()
            sample["numbers"] = np.array([is_filled.sum() - shoes, shoes, 100 * (tiles >= _FAINTEST).mean()])
        elif self.field == "mask":
            masks = np.select([tiles >= _FAINTEST, tiles > 0], [classes[:, None, None] + 1, IGNORED], 0)
            sample["mask"] = _join_tiles(masks)
        return sample


def _draw_cells(article_count: int) -> np.ndarray:
    generator = generator_for("mosaics")
    cells = generator.permutation(article_count)[: article_count // _CELLS * _CELLS].reshape(-1, _CELLS)
    cells[generator.random(cells.shape) > _FILLED_SHARE] = -1
    return cells


def _join_tiles(tiles: np.ndarray) -> np.ndarray:
    return np.block([[tiles[0], tiles[1]], [tiles[2], tiles[3]]])
