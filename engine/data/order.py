"""Which samples make up each step's global batch. It depends on the seed and the step alone."""

import numpy as np

from ...models.parallel import generator_for


class Order:
    """With `repeats`, an epoch keeps its length, and shows a part of the data that many times, augmented anew."""

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = False,
        repeats: int = 1,
        drop_last: bool = False,
    ) -> None:
        self._size, self._batch_size, self._seed, self._shuffle, self._repeats = (
            size,
            batch_size,
            seed,
            shuffle,
            repeats,
        )
        self.steps_per_epoch = size // batch_size if drop_last and size >= batch_size else -(-size // batch_size)
        self._permutation = (-1, np.arange(0))

    def epoch(self, step: int) -> int:
        """Steps and epochs count from 1."""
        return (step - 1) // self.steps_per_epoch + 1

    def batch_length(self, step: int) -> int:
        return min(self._batch_size, self._size - self._start(step))

    def batch(self, step: int) -> list[tuple[int, int]]:
        """Each sample's index, and which of its repeats this is."""
        places, repeats = np.divmod(self._start(step) + np.arange(self.batch_length(step)), self._repeats)
        if self._shuffle:
            if self._permutation[0] != (epoch := self.epoch(step)):
                self._permutation = (epoch, generator_for(self._seed, "order", epoch).permutation(self._size))
            places = self._permutation[1][places]
        batch = np.stack([places, repeats], axis=1)
        if self._repeats > 1:  # mixup pairs neighbours, which should not be copies of one image
            generator_for(self._seed, "repeats", step).shuffle(batch)
        return [(index, repeat) for index, repeat in batch.tolist()]

    def _start(self, step: int) -> int:
        return (step - 1) % self.steps_per_epoch * self._batch_size
