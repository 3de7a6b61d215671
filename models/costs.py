"""What a layer would cost on a grid. Layers report it themselves, and the planner adds it up."""

import math
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from statistics import NormalDist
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
    samples: int = 1  # in a micro-batch. Only drop-path's share depends on it.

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
    kept_variance: float = 0  # of a sample's `kept` from step to step, as the mean over a micro-batch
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

    def for_share(self, share: float, variance: float = 0) -> "Cost":
        """Returns the cost if only a share of the samples is computed, which has this mean and variance."""
        names = ("forward", "backward", "touched", "kept", "across_columns", "across_tokens")
        scaled: dict[str, Any] = {name: share * getattr(self, name) for name in names}
        return replace(self, **scaled, kept_variance=variance * self.kept**2)


def computed_share(drop_rate: float, samples: int, multiple: int = 1) -> tuple[float, float]:
    """Returns the mean and variance of the share of `samples` that a branch computes under drop-path.

    The number that are kept is binomial, and is rounded up to a `multiple`.
    """
    variance = drop_rate * (1 - drop_rate) / samples
    if multiple == 1 or not variance:
        return 1 - drop_rate, variance
    kept = NormalDist(samples * (1 - drop_rate), samples * math.sqrt(variance))
    counts = [*range(0, samples, multiple), samples]
    at_most = [0.0, *(kept.cdf(count + 0.5) for count in counts[:-1]), 1.0]
    chances = {count / samples: high - low for count, (low, high) in zip(counts, pairwise(at_most), strict=True)}
    mean = sum(share * chance for share, chance in chances.items())
    return mean, sum((share - mean) ** 2 * chance for share, chance in chances.items())
