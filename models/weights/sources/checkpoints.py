"""Opens a run's checkpoint as a source of weights."""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import Checkpoint
from ...errors import InputError
from ...parallel import Layout
from ..contents import LazyTensor, Source


def open_checkpoint(checkpoint: Checkpoint, ema: bool) -> Source:
    """Returns the model's tensors in timm's shapes, or with `ema` their moving averages."""
    entries: dict[str, Any] = checkpoint.metadata.state_dict_metadata
    if ema and not any(key.startswith("ema.") for key in entries):
        raise InputError(f"{checkpoint.folder} holds no EMA weights: the run did not set train.ema_decay")

    def load(key: str, layout: Layout) -> Tensor:
        stored = {key: torch.empty(entries[key].size, dtype=entries[key].properties.dtype)}
        checkpoint.load_into(stored)
        return layout.from_stored(stored[key])

    checkpoint.hold()
    tensors = {}
    for name, layout in checkpoint.manifest.layouts.items():
        # Frozen weights have no average.
        key = f"ema.{name}" if ema and f"ema.{name}" in entries else f"model.{name}"
        tensors[name] = LazyTensor(layout.shape, entries[key].properties.dtype, partial(load, key, layout))
    for name in checkpoint.manifest.buffers:
        entry = entries[f"model.{name}"]
        whole = Layout.repeated_in_columns(*entry.size)
        tensors[name] = LazyTensor(whole.shape, entry.properties.dtype, partial(load, f"model.{name}", whole))
    header = {"vit2d": json.dumps(checkpoint.manifest.description.to_json())}
    return Source(str(checkpoint.folder), tensors, header, as_saved=dict(tensors))
