"""The devices, and the links between them."""

import math
import os
from dataclasses import dataclass

import torch

from ..config import ParallelConfig

_BYTES_PER_GIGABIT = 1e9 / 8


@dataclass(frozen=True)
class _Defaults:
    """What is assumed of a device, unless the config says."""

    gigabytes: float
    tflops: float
    gigabits_between_nodes: float
    gigabits_within_node: float


_GPU = _Defaults(gigabytes=80, tflops=400, gigabits_between_nodes=400, gigabits_within_node=2400)
_CPU_RANK = _Defaults(gigabytes=0, tflops=0.04, gigabits_between_nodes=5, gigabits_within_node=5)
_GPUS_PER_NODE = 8
_OUTSIDE_THE_ALLOCATOR = 2e9  # bytes left to CUDA's context, its libraries and NCCL
_SAFE_SHARE = 0.92  # of the rest, as the estimate may be low


@dataclass(frozen=True)
class Hardware:
    memory: float  # bytes per device
    flops: float  # sustained, per device
    bandwidth: float  # bytes per second that a device can send to another node
    node_bandwidth: float  # and within its own
    per_node: int  # devices
    ranks_per_core: float = 1  # above 1 where CPU ranks outnumber the cores

    @classmethod
    def of(
        cls, parallel: ParallelConfig, device: torch.device | None = None, per_node: int | None = None
    ) -> "Hardware":
        """Reads the config. What it leaves out comes from the job's `device` and nodes, or is a current GPU's."""
        per_node = parallel.gpus_per_node or per_node or _GPUS_PER_NODE
        defaults = _GPU
        gigabytes = _GPU.gigabytes
        ranks_per_core = 1.0
        if device is not None and device.type == "cuda":
            gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
        elif device is not None:
            defaults = _CPU_RANK
            gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9 / per_node
            ranks_per_core = max(1.0, per_node / (os.cpu_count() or 1))
        # One bandwidth, with no word of nodes, is that of all links.
        all_links = parallel.bandwidth_gbit if parallel.gpus_per_node is None else None
        gigabits_within_node = parallel.node_bandwidth_gbit or all_links or defaults.gigabits_within_node
        return cls(
            memory=1e9 * (parallel.device_memory_gb or gigabytes),
            flops=1e12 * (parallel.device_tflops or defaults.tflops),
            bandwidth=_BYTES_PER_GIGABIT * (parallel.bandwidth_gbit or defaults.gigabits_between_nodes),
            node_bandwidth=_BYTES_PER_GIGABIT * gigabits_within_node,
            per_node=per_node,
            ranks_per_core=ranks_per_core,
        )

    @property
    def is_gpu(self) -> bool:
        return self.flops > 1e12

    @property
    def usable_memory(self) -> float:
        """The most that an estimate may be, for its layout to fit."""
        if not self.is_gpu:
            return _SAFE_SHARE * self.memory
        return _SAFE_SHARE * (self.memory - min(_OUTSIDE_THE_ALLOCATOR, self.memory / 4))

    def neighbours(self, size: int, stride: int, processes: int) -> int:
        """Returns how many of a group of `size` ranks, each `stride` after the last, are sure to share a node."""
        if processes <= self.per_node or self.per_node % (size * stride) == 0:
            return size
        return math.gcd(size, self.per_node // stride) if self.per_node % stride == 0 else 1

    def __str__(self) -> str:
        within = self.node_bandwidth / _BYTES_PER_GIGABIT
        between = self.bandwidth / _BYTES_PER_GIGABIT
        return (
            f"{self.memory / 1e9:.3g} GB and {self.flops / 1e12:g} TFLOP/s each, {self.per_node} a node, "
            f"{within:g} Gbit/s within a node and {between:g} between"
        )
