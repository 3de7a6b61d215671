"""What a layer would cost on a grid. Layers report it themselves, and the planner adds it up."""

from dataclasses import dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class Cut:
    """How the model would be spread and run."""

    cols: int
    token_split: int
    element: int  # bytes of an activation
    saving: bool
    recompute: bool
    compiled: bool

    def of_width(self, width: int, groups: int | None = None) -> int:
        """The busiest column's share, in whole `groups`."""
        return -(-(groups or width) // self.cols) * (width // (groups or width))

    def of_tokens(self, tokens: int) -> int:
        return -(-tokens // self.token_split)


@dataclass(frozen=True)
class Cost:
    """For one sample's forward and backward pass on the busiest rank, or for one whole pass where it says so."""

    forward: float = 0  # operations of matrix products
    backward: float = 0
    touched: float = 0  # bytes that other kernels read and write
    kept: float = 0  # bytes, for the backward pass
    across_columns: float = 0  # bytes sent
    across_tokens: float = 0
    working: float = 0  # bytes that are needed for a moment, beside all that is kept
    scratch: float = 0  # likewise, for a pass
    column_calls: int = 0  # collectives in a pass
    token_calls: int = 0
    blocks: int = 0  # how often a block is run in a pass

    def __add__(self, other: "Cost") -> "Cost":
        total: dict[str, Any] = {
            entry.name: getattr(self, entry.name) + getattr(other, entry.name) for entry in fields(self)
        }
        total |= {"working": max(self.working, other.working), "scratch": max(self.scratch, other.scratch)}
        return Cost(**total)

    def for_share(self, share: float) -> "Cost":
        """If only this share of the samples is computed."""
        names = ("forward", "backward", "touched", "kept", "across_columns", "across_tokens")
        return replace(self, **{name: share * getattr(self, name) for name in names})
