"""The random windows that a dense task trains on: how many an epoch takes of each image, and where they lie."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .scenes import Scenes, Shape
from .sources import MaskedImages
from .splits import Sample, Samples, unwrapped


def window_counts(samples: Samples, shape: Shape, spacing: Sequence[float] | None) -> np.ndarray:
    """Returns how many windows of this shape hold as many pixels as each image, and at least one.

    A Dataset's images get one each, since their sizes are known only once they are all decoded.
    """
    pairs, indices = unwrapped(samples)
    if not isinstance(pairs, MaskedImages):
        return np.ones(len(samples), dtype=np.int64)
    sides = pairs.sizes[indices] * (1 if spacing is None else pairs.spacings[indices] / spacing)
    return np.maximum(1, sides / shape).prod(1).round().astype(np.int64)


@dataclass(frozen=True)
class RareClasses:
    """Places in the training masks where any class but the commonest is found."""

    share: float  # of the windows that are drawn at these places
    places: list[np.ndarray]  # for each class, rows of an image's index and a fraction of each of its sides

    @classmethod
    def of(cls, samples: Samples) -> "RareClasses | None":
        pairs, indices = unwrapped(samples)
        if not isinstance(pairs, MaskedImages) or not pairs.rare_share:
            return None
        found = [pairs.places[index] for index in indices]
        images = np.repeat(np.arange(len(found)), [len(rows) for rows in found])
        table = np.concatenate(found).astype(np.float64)
        classes = table[:, 0].copy()
        table[:, 0] = images
        commonest = pairs.labels[indices].sum(0).argmax()
        places = [table[classes == one] for one in np.unique(classes) if one != commonest]
        return cls(pairs.rare_share, places) if places else None

    def draw(self) -> tuple[int, list[float]]:
        """Returns an image and a place in it. Each class is as likely as any other."""
        image, *fractions = random.choice(random.choice(self.places)).tolist()
        return int(image), fractions


class TrainingWindows:
    """An epoch's windows, as samples. Their places are drawn from the global generators, which the loader seeds.

    Unless it `cuts`, it gives whole samples, and leaves the window to the transform.
    """

    def __init__(self, scenes: Scenes, counts: np.ndarray, cuts: bool = True) -> None:
        self._scenes = scenes
        self._ends = np.cumsum(counts)
        self._are_files = isinstance(unwrapped(scenes.samples)[0], MaskedImages)
        self._rare = RareClasses.of(scenes.samples)
        self._cuts = cuts or self._rare is not None or scenes.transform.takes_volumes

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Sample:
        image = int(np.searchsorted(self._ends, index, side="right"))
        if not self._cuts:
            return self._scenes.whole(image)
        place = None
        if self._rare is not None and random.random() < self._rare.share:
            image, place = self._rare.draw()
        scene = self._scenes[image] if self._are_files else self._scenes.drawn(image)
        corner = []
        for axis, (side, length) in enumerate(
            zip(scene.sizes.scaled, self._scenes.transform.window_shape, strict=True)
        ):
            lowest, highest = sorted((0, side - length))  # a smaller image lies anywhere within its window
            if place is None:
                corner.append(random.randint(lowest, highest))
            else:  # a class that was always at the centre would be learnt by its position
                start = int(place[axis] * side) - random.randint(length // 4, 3 * length // 4)
                corner.append(min(highest, max(lowest, start)))
        return scene.window(tuple(corner))
