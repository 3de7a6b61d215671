"""Which device a rank takes, and whether the ranks' choices go together."""

import os
import socket
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..errors import InputError
from .cuda_driver import gpus_within_reach, why_gpus_are_unusable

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
    if not gpus and (problem := why_gpus_are_unusable()):
        raise InputError(f"{problem}. {_ON_THE_CPU}")
    if not gpus and wanted == "auto":
        return torch.device("cpu")
    if not gpus:
        raise InputError("the device is set to cuda, and this process sees no GPU")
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


def device_identity(device: torch.device) -> str:
    if device.type != "cuda":
        return f"the CPU of {socket.gethostname()}"
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())  # as NCCL tells hosts apart
    return f"GPU {torch.cuda.get_device_properties(device).uuid} of {host}"


def conflict_among(identities: Sequence[str]) -> str:
    """What keeps ranks with these devices from working together, if anything."""
    on_gpus = [rank for rank, identity in enumerate(identities) if identity.startswith("GPU")]
    on_cpus = sorted(set(range(len(identities))) - set(on_gpus))
    if on_gpus and on_cpus:
        return (
            f"rank {on_gpus[0]} has a GPU, and rank {on_cpus[0]} only {identities[on_cpus[0]]}. "
            "Give every rank a GPU, or set parallel.device=cpu."
        )
    owners: dict[str, int] = {}
    for rank in on_gpus:
        if (owner := owners.setdefault(identities[rank], rank)) != rank:
            return f"ranks {owner} and {rank} share {identities[rank]}. Give each its own, or set parallel.device=cpu."
    return ""


def _may_see_only_its_own_gpu() -> bool:
    """As under `srun --gpus-per-task 1`. torchrun shows each rank all of the node's GPUs."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    return "SLURM_LOCALID" in os.environ or "LOCAL_WORLD_SIZE" not in os.environ
