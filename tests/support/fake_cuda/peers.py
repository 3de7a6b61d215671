"""Makes this process one rank of a job. NCCL's process group is torch's real one, and the hosts' is its `fake` one."""

from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend

_UNIQUE_ID = bytes(128)


class _EchoStore(dist.Store):
    """Has NCCL's unique id under every key that this rank has not set, as if rank 0 had left it there."""

    def __init__(self):
        super().__init__()
        self._values = {}

    def set(self, key, value):
        self._values[key] = value

    def get(self, key):
        return self._values.get(key, _UNIQUE_ID)

    def check(self, keys):
        return all(key in self._values for key in keys)

    def wait(self, keys, timeout=None):
        pass

    def clone(self):
        return self


@contextmanager
def one_rank_of(settings, device):
    """Without real hosts it starts torch.distributed, as a user's program may, and `World` then knows it is alone."""
    rank = settings.rank
    split_group = dist.split_group
    destroy_process_group = dist.destroy_process_group
    numbers = count(1)

    def announcing(*args, split_ranks, **options):
        own = next(ranks for ranks in split_ranks if rank in ranks)
        device.announce_communicator(next(numbers), own, rank)
        if not settings.real_hosts:
            return dist.new_subgroups_by_enumeration(split_ranks, **options)[0]  # older fake backends cannot split
        return split_group(*args, split_ranks=split_ranks, **options)

    def after_waiting(*args):
        torch.cuda.synchronize()  # torch polls for the collectives to finish, which on this device they never would
        destroy_process_group(*args)

    device.announce_communicator(0, list(range(settings.world)), rank)
    store = _EchoStore()
    if not settings.real_hosts:
        gpu = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(gpu)
        dist.init_process_group("cpu:fake,cuda:nccl", store=store, rank=rank, world_size=settings.world, device_id=gpu)
    with patch.multiple(dist, split_group=announcing, destroy_process_group=after_waiting):
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
