"""The sampler: which samples make up each step's global batch. That depends on the seed and the step alone."""

from dataclasses import dataclass

import numpy as np

from ...models.parallel import generator_for

_MAX_SHUFFLE_WINDOW = 10_000  # samples; a window is still at least four batches


@dataclass
class Order:
    """The order of `size` samples in every epoch. No option changes an epoch's length but `drop_last`.

    Attributes:
        repeats: repeated augmentation. An epoch shows 1/`repeats` of the data, each sample that many times.
        balance: each sample's class. An epoch then shows all classes equally often.
        shards: each sample's shard. The shards are shuffled, and then the samples within a sliding window.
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
        full_batches, remainder = divmod(self.size, self.batch_size)
        has_short_batch = remainder > 0 and not (self.drop_last and full_batches)
        self.steps_per_epoch = full_batches + 1 if has_short_batch else full_batches
        self._cached_epoch = -1
        self._cached_order = np.zeros((0, 2), dtype=np.int64)

    def epoch(self, step: int) -> int:
        """Returns the step's epoch. Steps and epochs count from 1."""
        return (step - 1) // self.steps_per_epoch + 1

    def batch_length(self, step: int) -> int:
        """Returns the number of samples in the step's global batch."""
        return min(self.batch_size, self.size - self._start(step))

    def batch(self, step: int) -> list[tuple[int, int]]:
        """Returns each sample's index, and which of its repeats in the epoch this is."""
        positions = self._start(step) + np.arange(self.batch_length(step))
        indices, repeats = np.divmod(positions, self.repeats)
        if self.shuffle or self.balance is not None:
            indices, earlier_draws = self._epoch_order(self.epoch(step))[indices].T
            repeats = earlier_draws * self.repeats + repeats
        batch = np.stack([indices, repeats], axis=1)
        if self.repeats > 1:  # mixup pairs neighbours, which should not be copies of one image
            generator_for(self.seed, "repeats", step).shuffle(batch)
        return [(index, repeat) for index, repeat in batch.tolist()]

    def _epoch_order(self, epoch: int) -> np.ndarray:
        """Returns [samples, 2]: each index, and how often the epoch has drawn it before."""
        if epoch != self._cached_epoch:
            self._cached_order = self._draw(generator_for(self.seed, "order", epoch))
            self._cached_epoch = epoch
        return self._cached_order

    def _draw(self, generator: np.random.Generator) -> np.ndarray:
        if self.balance is not None:
            return self._draw_balanced(self.balance, generator)
        if self.shards is not None:
            indices = self._shuffle_shards(self.shards, generator)
        else:
            indices = generator.permutation(self.size)
        return np.stack([indices, np.zeros_like(indices)], axis=1)

    def _draw_balanced(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Lets the classes take turns, each cycling through its own shuffled samples. Then shuffles the draws."""
        shuffled = generator.permutation(self.size)
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
        turns, classes = np.divmod(np.arange(self.size), len(counts))
        classes = generator.permutation(len(counts))[classes]  # so that the last, partial round favours no class
        earlier_draws, members = np.divmod(turns, counts[classes])
        return generator.permutation(np.stack([by_class[starts[classes] + members], earlier_draws], axis=1))

    def _shuffle_shards(self, shards: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Returns the indices shard by shard, in a random order of shards, each moved by up to a window's length."""
        lengths = np.bincount(shards)
        by_shard = np.argsort(generator.permutation(len(lengths))[shards], kind="stable")
        window = max(4 * self.batch_size, min(_MAX_SHUFFLE_WINDOW, 4 * int(np.median(lengths))))
        return by_shard[np.argsort(np.arange(self.size) + window * generator.random(self.size))]

    def _start(self, step: int) -> int:
        return (step - 1) % self.steps_per_epoch * self.batch_size
