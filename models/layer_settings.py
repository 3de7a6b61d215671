"""LoRA's settings and the limit of overlap. They need no torch, so that a config is checked before it is imported."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from .errors import InputError, did_you_mean

MAX_OVERLAP = 64
Target = Literal["qkv", "proj", "fc1", "fc2"]
TARGETS = get_args(Target)
_MAX_RANK = 4096


@dataclass(frozen=True)
class Lora:
    """LoRA's settings. Each block's `targets` compute with weight + alpha / rank x B @ A."""

    rank: int = 8
    alpha: float | None = None  # the rank, unless it is given
    targets: tuple[str, ...] = TARGETS

    @classmethod
    def of(cls, settings: object) -> "Lora":
        """Returns the settings that a dict or another `Lora` holds."""
        if isinstance(settings, cls):
            return settings
        if not isinstance(settings, dict):
            raise InputError(f"lora should be a dict such as {{'rank': 8}}, not {settings!r}")
        unknown = settings.keys() - {"rank", "alpha", "targets"}
        if unknown:
            raise InputError(f"lora has no key '{unknown.pop()}'. Its keys are rank, alpha and targets.")
        return cls(**settings)

    def __post_init__(self) -> None:
        if type(self.rank) is not int or not 1 <= self.rank <= _MAX_RANK:
            raise InputError(f"lora's rank must be a whole number from 1 to {_MAX_RANK}, not {self.rank!r}")
        alpha = self.rank if self.alpha is None else self.alpha
        if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
            raise InputError(f"lora's alpha must be above 0, not {alpha!r}")
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        for target in targets or [""]:
            if target not in TARGETS:
                raise InputError(f"lora has no target '{target}'. {did_you_mean(target, TARGETS)}")
        object.__setattr__(self, "alpha", alpha)
        object.__setattr__(self, "targets", tuple(target for target in TARGETS if target in targets))

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def __str__(self) -> str:
        return f"rank {self.rank} and alpha {self.alpha:g} on {', '.join(self.targets)}"
