"""What the writer needs to know of one of transformers' models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ....architecture import Architecture
from ..keys import rename

State = dict[str, Tensor]
_ALWAYS_FREE = (
    *("img_size", "patch_size", "in_chans", "num_classes", "embed_dim", "depth", "num_heads", "mlp_ratio"),
    *("act_layer", "norm_eps"),
)


@dataclass(frozen=True)
class Family:
    title: str
    # The fields in which its model nearest to a given one is not the first ViT, beside sizes, activation and eps.
    nearest: Callable[[Architecture], dict[str, Any]]
    config: Callable[[Architecture, dict[str, Any]], dict[str, Any]]  # the second argument has the keys that all share
    state: Callable[[Architecture, State], State]  # from vit2d's names, with q, k and v apart

    def lacks(self, spec: Architecture) -> list[str]:
        nearest = {name: getattr(spec, name) for name in _ALWAYS_FREE} | self.nearest(spec)
        return spec.differs_from(Architecture().supposing(nearest))


def in_blocks(prefix: str, table: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.#.{old}": f"blocks.#.{new}" for old, new in table.items()}


def named_backwards(state: State, table: Mapping[str, str], body: str = "") -> State:
    """`body` is the attribute under which a classifier keeps all but its head."""
    backwards = [(ours, theirs) for theirs, ours in table.items()]
    return {
        ("" if name.startswith("head.") else body) + rename(name, backwards): tensor for name, tensor in state.items()
    }
