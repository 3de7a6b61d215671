"""Settings of LoRA, recomputation and overlap. They need no torch, so a config is checked before that is imported."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from .errors import InputError, did_you_mean

MAX_BLOCKS = 1024
MAX_OVERLAP = 64
RecomputationKind = Literal["none", "selective", "full"]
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


@dataclass(frozen=True)
class Recomputation:
    """Which blocks of a stack use activation checkpointing.

    The first `full` ones keep only their input, and the next `selective` ones redo their norms and activation.
    The first blocks come last in the backward pass, when there is room to run them again.
    """

    full: int = 0
    selective: int = 0

    @classmethod
    def of(cls, setting: object) -> "Recomputation":
        """Reads False, "selective", True, or a dict with the numbers of `full` and `selective` blocks."""
        if setting == "selective":
            return cls(selective=MAX_BLOCKS)
        if setting is None or isinstance(setting, int):
            return cls(full=MAX_BLOCKS if setting else 0)
        is_counts = isinstance(setting, Mapping) and all(type(n) is int and n >= 0 for n in setting.values())
        if isinstance(setting, Mapping) and is_counts and setting.keys() <= {"full", "selective"}:
            return cls(**setting)
        raise InputError(
            f"recompute must be False, 'selective', True, or numbers of blocks such as "
            f"{{'full': 2, 'selective': 10}}, not {setting!r}"
        )

    def kind(self, block: int) -> RecomputationKind:
        """Returns what the block with this index recomputes."""
        if block < self.full:
            return "full"
        return "selective" if block < self.full + self.selective else "none"

    @property
    def setting(self) -> bool | str | dict[str, int]:
        """The simplest value that `of` reads as this."""
        for word in (False, "selective", True):
            if self == self.of(word):
                return word
        return {"full": self.full, "selective": self.selective}

    def __bool__(self) -> bool:
        return self.full + self.selective > 0

    def __str__(self) -> str:
        """Returns the setting as YAML."""
        return str(self.setting).lower().replace("'", "")
