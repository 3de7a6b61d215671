"""Sets up CUDA's caching allocator for tensors whose sizes change from step to step, as they do under drop-path."""

import ctypes
import os

import torch

from .torch_internals import configure_allocator


def use_expandable_segments(device: torch.device) -> None:
    """Lets the allocator grow its segments, as fixed ones would fragment. The user's own setting stands."""
    own = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments" in own or "backend" in own:
        return
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # without it, torch crashes as it maps the first page
        configure_allocator(f"{own},expandable_segments:True".strip(","))
        torch.empty(1, device=device)
    except (OSError, RuntimeError):  # virtual GPUs may not map pages
        configure_allocator(f"{own},expandable_segments:False".strip(","))
