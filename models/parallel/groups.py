"""Process groups, made once for a job. Each holds threads and sockets, or NCCL's buffers, until the job ends."""

from datetime import timedelta

import torch.distributed as dist

from .torch_internals import process_groups


def subgroup(purpose: str, ranks: list[list[int]], timeout: timedelta) -> dist.ProcessGroup:
    """Returns this rank's group among `ranks`, which lists all ranks of the job. Every rank calls this."""
    description = _description(f"{purpose} of {len(ranks[0])} from {ranks[0][:2]}", timeout)
    group: object = _existing(description)
    if group is None and getattr(dist.group.WORLD, "bound_device_id", None) is not None:
        # NCCL then makes all the groups in one call.
        group = dist.split_group(split_ranks=ranks, timeout=timeout, group_desc=description)
    elif group is None:
        group, _ = dist.new_subgroups_by_enumeration(ranks, timeout=timeout, group_desc=description)
    assert isinstance(group, dist.ProcessGroup)
    return group


def host_group(purpose: str, timeout: timedelta) -> dist.ProcessGroup:
    """Returns a gloo group of all ranks, whose collectives never wait for a GPU. Every rank calls this."""
    description = _description(purpose, timeout)
    group = _existing(description) or dist.new_group(backend="gloo", timeout=timeout, group_desc=description)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _description(purpose: str, timeout: timedelta) -> str:
    return f"vit2d {purpose}, {timeout.total_seconds():g} s"


def _existing(description: str) -> dist.ProcessGroup | None:
    return next((group for group in process_groups() if group.group_desc == description), None)
