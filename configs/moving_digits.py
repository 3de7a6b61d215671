"""Video: in which direction does a handwritten digit move? No single frame tells.

Expected: far above chance (25%), which --set model.num_frames=1 --set model.tubelet_size=1 cannot beat.
docs/results.md has the measurement. For your own clips, use data.source video with a folder in data.root.
"""

import numpy as np

from vit2d.engine.data.builtin import all_digits

FRAMES, SIDE = 4, 12
MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


class MovingDigits:
    """Each digit starts anywhere and wraps around the edges, so that its place says nothing of its direction."""

    classes = tuple(MOVES)

    def __init__(self, digits: np.ndarray) -> None:
        self.stills = np.pad(digits, ((0, 0), (0, SIDE - 8), (0, SIDE - 8)))
        self.starts = np.random.default_rng(0).integers(SIDE, size=(len(self), 2))

    def __len__(self) -> int:
        return len(self.stills) * len(MOVES)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        digit, label = divmod(index, len(MOVES))
        shifts = self.starts[index] + np.arange(FRAMES)[:, None] * MOVES[self.classes[label]]
        return np.stack([np.roll(self.stills[digit], shift, (0, 1)) for shift in shifts]), label


DIGITS = all_digits().images

recipe = "none"
model = {"name": "vit_micro_2d_patch4_8", "in_chans": 1, "img_size": SIDE}
model |= {"num_frames": FRAMES, "tubelet_size": 2}
data = {"source": "custom", "train": MovingDigits(DIGITS[:1500]), "val": MovingDigits(DIGITS[1500:])}
data |= {"mean": 0.14, "std": 0.29, "crop_pct": 1.0}
train = {"batch_size": 64, "epochs": 4, "clip_grad_norm": 1.0}
optimizer = {"name": "adamw", "lr": 1e-3}
schedule = {"warmup_epochs": 0.5}
