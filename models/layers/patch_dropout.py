"""Patch dropout (Liu et al., 2022): training on a random part of each image's patches."""

import numpy as np
import torch
from torch import Tensor

from ..parallel import Grid, PartitionedLayer, RngKey, generator_for, to_device


class PatchDropout(PartitionedLayer):
    """Chooses the patches to embed, by the seed, the step and each sample's position in the global batch."""

    def __init__(self, rate: float, *, grid: Grid) -> None:
        super().__init__(grid)
        self.rate = rate

    @property
    def draws_masks(self) -> bool:
        return self.training

    @property
    def drops_samples(self) -> bool:
        return self.training

    def count_kept(self, patches: int) -> int:
        """Returns how many of so many patches are kept in training, as in timm."""
        return max(1, int(patches * (1 - self.rate)))

    def kept_patches(self, samples: int, patches: int, key: RngKey) -> Tensor | None:
        """Returns the indices of the kept patches as [samples, kept], or None outside training."""
        if not self.training:
            return None
        kept = self.count_kept(patches)
        step, first_sample = key

        def draw(step: int) -> np.ndarray:
            generator = generator_for(*self.identity, "patch dropout", step)
            # Each number takes one step of the stream, so a row can skip those of the samples before its own.
            generator.bit_generator.advance(first_sample * patches)  # type: ignore[attr-defined]
            return np.sort(generator.random((samples, patches)).argpartition(kept - 1)[:, :kept])

        fixed = self.grid.fixed_inputs
        if fixed is None:
            return to_device(torch.from_numpy(draw(step)), self.grid.device)
        return fixed.get((self, first_sample, samples), draw).long()
