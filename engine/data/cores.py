"""How many cores the loader may use."""

import math
import os
import socket
from collections import Counter

import joblib

from ...models.parallel import World


def cores_of_the_job() -> int:
    """Counts this node's cores within the process's affinity, its container's quota and what SLURM gave the job."""
    return int(min(joblib.cpu_count(), _given_by_slurm()))


def cores_of_this_rank(world: World) -> int:
    """Counts the cores that this rank may run on, each divided among the ranks that share it. Every rank calls this."""
    host = socket.gethostname()
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    neighbours = [cores for name, cores in world.collect((host, own)) if name == host]
    sharers = Counter(core for cores in neighbours for core in cores)
    limits = [sum(1 / sharers[core] for core in own)]
    if joblib.cpu_count() < len(own):  # a container's quota, which all its ranks draw on
        limits.append(joblib.cpu_count() / len(neighbours))
    limits.append(_given_by_slurm() / len(neighbours))
    return int(min(limits) + 1e-6)


def _given_by_slurm() -> float:
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return int(given) if given.isdecimal() else math.inf
