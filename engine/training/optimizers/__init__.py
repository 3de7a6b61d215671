"""Optimizers that work on this rank's shards as plain tensors. DTensor's dispatch would cost the host far more.

To add one, subclass `ShardOptimizer`, list it in `OPTIMIZERS`, and add its name to `OptimizerConfig.name`.
"""

from .base import Group, ShardOptimizer
from .elementwise import Adam, AdamW, Sgd
from .lamb import Lamb
from .muon import Muon

OPTIMIZERS: dict[str, type[ShardOptimizer]] = {
    "sgd": Sgd,
    "adam": Adam,
    "adamw": AdamW,
    "lamb": Lamb,
    "muon": Muon,
}

__all__ = ["OPTIMIZERS", "Group", "ShardOptimizer"]
