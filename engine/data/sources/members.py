"""Samples whose files lie within larger ones."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..decode.files import Member
from ..splits import Files


@dataclass(frozen=True)
class Members(Files):
    """Files within shards."""

    shards: list[Path]
    shard_of: np.ndarray  # [samples]
    spans: np.ndarray  # [samples, offset and size]

    def path(self, index: int) -> Member:
        offset, size = self.spans[index].tolist()
        return Member(self.shards[self.shard_of[index]], self.name(index), offset, size)

    def identifier(self, index: int) -> str:
        return f"{self.shards[self.shard_of[index]].name}/{self.name(index)}"

    def known_sizes(self) -> np.ndarray:
        return self.spans[:, 1]
