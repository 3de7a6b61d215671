"""The bytes that the busiest rank sends in a step."""

import math
from dataclasses import dataclass

from .work import Work


@dataclass(frozen=True)
class Traffic:
    columns: float  # activations, and the samples that each column has decoded
    tokens: float
    rows: float  # weights and gradients
    replicas: float

    @classmethod
    def of(cls, work: Work) -> "Traffic":
        layout, shards = work.layout, work.shards
        decoded = math.ceil(work.samples / layout.cols) * work.decoded_bytes
        reduced = work.reductions * work.gradient_bytes
        return cls(
            work.samples * work.cost.across_columns
            + (layout.cols - 1) * (decoded + layout.accumulation * shards.used_whole),
            work.samples * work.cost.across_tokens,
            (layout.rows - 1) * (work.gathers * shards.sent + reduced),
            2 * (layout.replicas - 1) / layout.replicas * reduced,
        )

    @property
    def total(self) -> float:
        return self.columns + self.tokens + self.rows + self.replicas
