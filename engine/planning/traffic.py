"""The bytes that the busiest rank sends in a step."""

import math
from dataclasses import dataclass

from .work import Work


@dataclass(frozen=True)
class Traffic:
    columns: float  # tensor parallelism's activations, and the samples that each column has decoded
    sequence: float  # sequence parallelism's all-to-alls
    rows: float  # FSDP's all-gathers of weights and reduce-scatters of gradients
    replicas: float  # the all-reduce of gradients

    @classmethod
    def of(cls, work: Work) -> "Traffic":
        layout = work.layout
        decoded = math.ceil(work.samples / layout.cols) * work.decoded_bytes
        per_other_column = decoded + layout.accumulation * work.shards.column_bytes
        reduced = work.gradient_reductions * work.gradient_bytes
        return cls(
            columns=work.samples * work.cost.column_bytes + (layout.cols - 1) * per_other_column,
            sequence=work.samples * work.cost.sequence_bytes,
            rows=(layout.rows - 1) * (work.weight_gathers * work.shards.gathered_bytes + reduced),
            replicas=2 * (layout.replicas - 1) / layout.replicas * reduced,
        )

    @property
    def total(self) -> float:
        return self.columns + self.sequence + self.rows + self.replicas
