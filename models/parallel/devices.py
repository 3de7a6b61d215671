"""Chooses and sets up a rank's device, and checks that the ranks' devices can work together."""

import ctypes
import os
import socket
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..errors import InputError
from .cuda_driver import gpus_within_reach, why_gpus_are_unusable
from .torch_internals import configure_allocator

_ON_THE_CPU = "To use the CPU instead, add --set parallel.device=cpu, or in Python pass Grid(device='cpu')."


def choose_device(wanted: str) -> torch.device:
    """Returns this rank's device. "auto" gives the CPU only where there is no GPU, or the program has chosen gloo."""
    if wanted in ("cpu", "meta"):
        return torch.device(wanted)
    if wanted not in ("auto", "cuda"):
        raise InputError(f"device must be auto, cpu or cuda, not '{wanted}'")
    if wanted == "auto" and dist.is_initialized() and dist.get_backend() == "gloo":
        return torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):  # the error below says more than torch's warning
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        return _choose_gpu(gpus)
    problem = why_gpus_are_unusable()
    if problem:
        raise InputError(f"{problem}. {_ON_THE_CPU}")
    if wanted == "cuda":
        raise InputError("the device is set to cuda, and this process sees no GPU")
    return torch.device("cpu")


def _choose_gpu(gpus: int) -> torch.device:
    """Returns this rank's GPU, given how many it sees."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if gpus >= needed:
        return torch.device("cuda", local_rank)
    if gpus > 1 or not _may_see_only_its_own_gpu():
        raise InputError(
            f"{needed} processes on this node need a GPU each, and it has {gpus}. Start {gpus}. {_ON_THE_CPU}"
        )
    if "SLURM_LOCALID" in os.environ and gpus_within_reach() < needed:
        raise InputError(
            f"each of this node's {needed} tasks is confined to one GPU, so NCCL cannot reach the others'. "
            f"Use --gpus-per-node {needed} in the place of --gpus-per-task, or submit launch.sh."
        )
    return torch.device("cuda", 0)


def use_expandable_segments(device: torch.device) -> None:
    """Lets CUDA's caching allocator grow its segments, unless the user has set otherwise.

    Under drop-path the tensors' sizes change from step to step, and fixed segments would fragment.
    """
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments" in settings or "backend" in settings:
        return
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # without it, torch crashes as it maps the first page
        configure_allocator(f"{settings},expandable_segments:True".strip(","))
        torch.empty(1, device=device)
    except (OSError, RuntimeError):  # virtual GPUs may not map pages
        configure_allocator(f"{settings},expandable_segments:False".strip(","))


def device_identity(device: torch.device) -> str:
    """Returns a name for `device` that no other in the job has."""
    if device.type != "cuda":
        return f"the CPU of {socket.gethostname()}"
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())  # as NCCL tells hosts apart
    return f"GPU {torch.cuda.get_device_properties(device).uuid} of {host}"


def conflict_among(identities: Sequence[str]) -> str:
    """Returns why ranks with these devices cannot work together, or an empty string if they can."""
    on_gpus = [rank for rank, identity in enumerate(identities) if identity.startswith("GPU")]
    on_cpus = sorted(set(range(len(identities))) - set(on_gpus))
    if on_gpus and on_cpus:
        return (
            f"rank {on_gpus[0]} has a GPU, and rank {on_cpus[0]} only {identities[on_cpus[0]]}. "
            "Give every rank a GPU, or set parallel.device=cpu."
        )
    owners: dict[str, int] = {}
    for rank in on_gpus:
        owner = owners.setdefault(identities[rank], rank)
        if owner != rank:
            return f"ranks {owner} and {rank} share {identities[rank]}. Give each its own, or set parallel.device=cpu."
    return ""


def _may_see_only_its_own_gpu() -> bool:
    """Returns whether the launcher may hide the other GPUs, as `srun --gpus-per-task 1` does and torchrun does not."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    return "SLURM_LOCALID" in os.environ or "LOCAL_WORLD_SIZE" not in os.environ
