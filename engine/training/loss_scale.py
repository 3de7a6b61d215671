"""fp16's loss scale. It lives on the device, so that no step waits to learn whether it overflowed."""

import torch
from torch import Tensor

_GOOD_STEPS_TO_GROW = 2000


class LossScale:
    def __init__(self, scale: float, device: torch.device, good_steps: int = 0, skipped_steps: int = 0) -> None:
        self.scale, self.good_steps, self.skipped_steps = (
            torch.tensor(value, dtype=torch.float64, device=device) for value in (scale, good_steps, skipped_steps)
        )

    def adjust(self, overflow: Tensor) -> None:
        """Halves the scale after an overflow, and doubles it after many steps without one."""
        self.good_steps = torch.where(overflow, 0.0, self.good_steps + 1)
        self.skipped_steps = self.skipped_steps + overflow
        growth = torch.where(self.good_steps % _GOOD_STEPS_TO_GROW == 0, 2.0, 1.0)
        self.scale = self.scale * torch.where(overflow, 0.5, growth)
