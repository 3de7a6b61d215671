"""What the writer needs to know of one of transformers' models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ....architecture import Architecture
from ..keys import rename_key

State = dict[str, Tensor]
# The fields that every family's config.json has, with their keys there.
CONFIG_KEYS = {
    "img_size": "image_size",
    "patch_size": "patch_size",
    "in_chans": "num_channels",
    "embed_dim": "hidden_size",
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "act_layer": "hidden_act",
    "norm_eps": "layer_norm_eps",
}
_ALWAYS_FREE = (*CONFIG_KEYS, "num_classes", "mlp_ratio")  # each family states the last two in a way of its own


@dataclass(frozen=True)
class Family:
    """How to export to one of transformers' model classes."""

    title: str
    # Returns the non-default fields of the closest model that the class can express, apart from `_ALWAYS_FREE`.
    closest: Callable[[Architecture], dict[str, Any]]
    # Returns config.json, given the keys that all families share.
    config: Callable[[Architecture, dict[str, Any]], dict[str, Any]]
    # Returns the class's state dict, given vit2d's with q, k and v split.
    state: Callable[[Architecture, State], State]

    def unsupported_fields(self, spec: Architecture) -> list[str]:
        """Returns the fields of `spec` that the class cannot express. One that it does not list must be the default."""
        closest = {name: getattr(spec, name) for name in _ALWAYS_FREE} | self.closest(spec)
        return spec.differs_from(Architecture().supposing(closest))


def in_blocks(prefix: str, table: Mapping[str, str]) -> dict[str, str]:
    """Returns a table for the keys of every block, from one for the keys within a block."""
    return {f"{prefix}.#.{old}": f"blocks.#.{new}" for old, new in table.items()}


def to_transformers_names(state: State, table: Mapping[str, str], backbone_prefix: str = "") -> State:
    """Applies a reader's table in reverse. A classifier keeps all but its head under `backbone_prefix`."""
    reverse = [(ours, theirs) for theirs, ours in table.items()]
    renamed = {}
    for name, tensor in state.items():
        prefix = "" if name.startswith("head.") else backbone_prefix
        renamed[prefix + rename_key(name, reverse)] = tensor
    return renamed
