"""Counts the cores that the loader may use."""

import math
import os
import socket
from collections import Counter

import joblib

from ...models.parallel import World


def cores_of_the_job() -> int:
    """Counts this node's cores within the process's affinity, its container's quota and what SLURM gave the job."""
    return int(min(joblib.cpu_count(), _slurm_cores()))


def cores_of_this_rank(world: World) -> int:
    """Counts the cores that this rank may run on, each divided among the ranks that share it. Every rank calls this."""
    host = socket.gethostname()
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    local_affinities = [cores for name, cores in world.collect((host, own)) if name == host]
    local_ranks = len(local_affinities)
    ranks_per_core = Counter(core for cores in local_affinities for core in cores)
    limits = [sum(1 / ranks_per_core[core] for core in own), _slurm_cores() / local_ranks]
    if joblib.cpu_count() < len(own):  # a container's quota, which all its ranks share
        limits.append(joblib.cpu_count() / local_ranks)
    return int(min(limits) + 1e-6)  # a sum of fractions may round to just below a whole number


def _slurm_cores() -> float:
    """Returns the cores that SLURM gave the job on this node, or infinity outside SLURM."""
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return int(given) if given.isdecimal() else math.inf
