"""A task's part of the recipe, which gives values to the keys that a config leaves unset."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Hyperparameters:
    """The settings for one kind of job. Its rates are AdamW's at `batch_size`, and follow the batch's square root."""

    name: str
    source: str  # the paper or project that they come from
    batch_size: int
    lr: float
    epochs: int
    head_lr: float | None = None
    layer_decay: float | None = None
    weight_decay: float = 0.05
    drop_path_rate: float = 0.0
    warmup_share: float = 0.05  # of the run
    follows_model: bool = True  # whether the rate follows the ViT's width, or the size of its loaded weights


@dataclass(frozen=True)
class TaskRecipe:
    """What a task adds to the recipe. The defaults add nothing, since what helps an unknown objective is unknown."""

    values: Mapping[str, Any] = field(default_factory=dict)  # by dotted key
    job: Hyperparameters | None = None  # in place of those for training from scratch, fine-tuning or LoRA
    head_lr_factor: float = 1.0  # on the rate of a new head
    largest_batch_size: int = 256
    uses_drop_path: bool = False  # at the job's rate, in a ViT that is deep enough
    shrinks_new_head: bool = False  # whether a new head on pretrained weights starts near zero
    validations: int | None = None  # how many a run has after its start, in place of one for each epoch


def cosine_schedule(first: float, last: float, step: int, steps: int) -> float:
    """Returns the value at `step` of half a cosine from `first`, at step 1, towards `last`."""
    return last + (first - last) * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
