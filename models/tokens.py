"""Which token is which."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TokenLayout:
    """Prefix tokens, of which the class token is the first, and then the patches in the order of `patch_grid`."""

    prefix: int
    patch_grid: tuple[int, int, int]  # along time, height and width

    @property
    def patches(self) -> int:
        return math.prod(self.patch_grid)

    @property
    def count(self) -> int:
        return self.prefix + self.patches

    def prefix_of(self, tokens: Tensor) -> Tensor:
        """Of [samples, tokens, width]."""
        return tokens[:, : self.prefix]

    def patches_of(self, tokens: Tensor) -> Tensor:
        return tokens[:, self.prefix :]


def select_tokens(tokens: Tensor, chosen: Tensor) -> Tensor:
    """Of [samples, tokens, width], those that `chosen` [samples, some] numbers."""
    return tokens.gather(1, chosen[..., None].expand(-1, -1, tokens.shape[2]))
