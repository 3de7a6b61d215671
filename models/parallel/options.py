"""How a module is held and run on the grid."""

from dataclasses import dataclass

import torch

from ..errors import InputError
from ..layer_settings import MOST_OVERLAP

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class ShardOptions:
    seed: int = 0
    dtype: torch.dtype = torch.float32
    precision: str = "fp32"
    memory: str = "fast"
    offload: bool = False
    bf16_weights: tuple[str, ...] = ()
    overlap: int | str = "auto"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be fp32, bf16 or fp16, not '{self.precision}'")
        if self.memory not in ("fast", "saving"):
            raise InputError(f"memory must be fast or saving, not '{self.memory}'")
        if self.overlap != "auto" and not (type(self.overlap) is int and 1 <= self.overlap <= MOST_OVERLAP):
            raise InputError(f"overlap must be auto or a whole number from 1 to {MOST_OVERLAP}, not {self.overlap!r}")

    @property
    def half(self) -> torch.dtype | None:
        """The type that autocast computes in, if any."""
        return PRECISIONS[self.precision]

    @property
    def saves_memory(self) -> bool:
        return self.memory == "saving"
