"""Which samples make up each step's global batch. It depends on the seed and the step alone."""

from dataclasses import dataclass

import numpy as np

from ...models.parallel import generator_for

_LONGEST_WINDOW = 10_000  # samples of shards that are shuffled among each other, unless a few batches are more


@dataclass
class Order:
    """With `repeats`, an epoch keeps its length, and shows a part of the data that many times, augmented anew.

    With each sample's class in `balance`, it keeps its length too, and shows all classes equally often.
    With each one's shard in `shards`, the shards are shuffled, and then the samples within a window that moves along.
    """

    size: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    repeats: int = 1
    drop_last: bool = False
    balance: np.ndarray | None = None
    shards: np.ndarray | None = None

    def __post_init__(self) -> None:
        whole, rest = divmod(self.size, self.batch_size)
        keeps_rest = rest > 0 and not (self.drop_last and whole)
        self.steps_per_epoch = whole + 1 if keeps_rest else whole
        self._drawn = (-1, np.zeros((0, 2), dtype=np.int64))

    def epoch(self, step: int) -> int:
        """Steps and epochs count from 1."""
        return (step - 1) // self.steps_per_epoch + 1

    def batch_length(self, step: int) -> int:
        return min(self.batch_size, self.size - self._start(step))

    def batch(self, step: int) -> list[tuple[int, int]]:
        """Each sample's index, and which of its repeats this is."""
        places, repeats = np.divmod(self._start(step) + np.arange(self.batch_length(step)), self.repeats)
        if self.shuffle or self.balance is not None:
            if self._drawn[0] != (epoch := self.epoch(step)):
                self._drawn = (epoch, self._draw(epoch))
            places, earlier = self._drawn[1][places].T
            repeats = earlier * self.repeats + repeats
        batch = np.stack([places, repeats], axis=1)
        if self.repeats > 1:  # mixup pairs neighbours, which should not be copies of one image
            generator_for(self.seed, "repeats", step).shuffle(batch)
        return [(index, repeat) for index, repeat in batch.tolist()]

    def _draw(self, epoch: int) -> np.ndarray:
        """[samples, 2]: each index, and how often the epoch has drawn it before."""
        generator = generator_for(self.seed, "order", epoch)
        is_windowed = self.shards is not None and self.balance is None
        shuffled = self._through_shards(generator) if is_windowed else generator.permutation(self.size)
        if self.balance is None:
            return np.stack([shuffled, np.zeros_like(shuffled)], axis=1)
        by_class = shuffled[np.argsort(self.balance[shuffled], kind="stable")]
        _, starts, counts = np.unique(self.balance[by_class], return_index=True, return_counts=True)
        turns, classes = np.divmod(np.arange(self.size), len(counts))
        classes = generator.permutation(len(counts))[classes]  # which ones get the turns that are left over
        earlier, members = np.divmod(turns, counts[classes])
        return generator.permutation(np.stack([by_class[starts[classes] + members], earlier], axis=1))

    def _through_shards(self, generator: np.random.Generator) -> np.ndarray:
        assert self.shards is not None
        lengths = np.bincount(self.shards)
        in_sequence = np.argsort(generator.permutation(len(lengths))[self.shards], kind="stable")
        window = max(4 * self.batch_size, min(_LONGEST_WINDOW, 4 * int(np.median(lengths))))
        return in_sequence[np.argsort(np.arange(self.size) + window * generator.random(self.size))]

    def _start(self, step: int) -> int:
        return (step - 1) % self.steps_per_epoch * self.batch_size
