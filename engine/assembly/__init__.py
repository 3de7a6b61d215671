"""From a config to a task's model on its grid, and to the batches that feed it."""

from .blueprint import Blueprint, join_world, open_config_weights, recorded_in_config_weights
from .class_matching import as_two_classes, match_classes, rows_named
from .feeding import Feed, Feeder
from .network import Network, assemble, saved_masks
from .pixel_scale import with_measured_scale
from .placing import place, planned_model
from .reading import Read, Reading

__all__ = [
    "Blueprint",
    "Feed",
    "Feeder",
    "Network",
    "Read",
    "Reading",
    "as_two_classes",
    "assemble",
    "join_world",
    "match_classes",
    "open_config_weights",
    "place",
    "planned_model",
    "recorded_in_config_weights",
    "rows_named",
    "saved_masks",
    "with_measured_scale",
]
