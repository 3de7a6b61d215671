"""The processes of a job: joining them, choosing their device, and agreeing on small things."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..errors import InputError
from .cpu import tune_for_cpu

S = TypeVar("S")
T = TypeVar("T")
DEFAULT_TIMEOUT = 600.0


class World:
    """Joins the processes that torchrun started. A process without a launcher is a world of one."""

    def __init__(self, device: str = "auto", timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = timedelta(seconds=timeout)
        self.device = _choose_device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        elif self.device.type == "cpu":
            tune_for_cpu()
        self.size = 1 if self.device.type == "meta" else process_count()
        self.rank = 0
        self._hosts: dist.ProcessGroup | None = None
        if self.size > 1:
            self.connect()
            self.rank = dist.get_rank()
            self._hosts = self.new_host_group()

    def connect(self) -> None:
        """Starts torch.distributed, unless the user's program has."""
        if dist.is_initialized():
            return
        store: dist.Store = dist.HashStore()
        rank = 0
        if self.size > 1:
            # Ranks on a busy file system can start minutes apart, however short the timeout for a dead peer is.
            patience = max(self.timeout, timedelta(seconds=DEFAULT_TIMEOUT))
            store, rank, _ = next(dist.rendezvous("env://", timeout=patience))
            if os.environ.get("LOCAL_WORLD_SIZE") == str(self.size):
                # torchrun keeps its store across restarts, with the addresses of the dead ranks in it.
                store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            store.set(f"arrived/{rank}", "")
            store.wait([f"arrived/{peer}" for peer in range(self.size)], patience)
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=self.size, timeout=self.timeout)

    def new_host_group(self) -> dist.ProcessGroup | None:
        """A group of all ranks whose collectives never wait for the device."""
        if self.size == 1:
            return None
        backend = "fake" if self._is_simulated else "gloo"
        return cast(dist.ProcessGroup, dist.new_group(backend=backend, timeout=self.timeout))

    def limit_waiting(self, group: dist.ProcessGroup) -> None:
        if not self._is_simulated:
            group.set_timeout(self.timeout)

    @property
    def _is_simulated(self) -> bool:
        """On torch's `fake` backend one process plays one rank of many, to measure what that rank costs."""
        return dist.get_backend() == "fake"

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 and gives every rank its result, or its complaint."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (InputError, OSError) as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, src=0, group=self._hosts)
        if outcome[1] is not None:
            raise InputError(outcome[1])
        return outcome[0]

    def share_out(self, work: Callable[[S], T], items: Sequence[S]) -> list[T]:
        """Each rank works on some of the items. All get every result in order, or the earliest item's complaint."""
        own: list[T] = []
        complaint = None
        try:
            for item in items[self.rank :: self.size]:
                own.append(work(item))
        except InputError as error:
            complaint = (self.rank + len(own) * self.size, str(error))
        shares = self.collect((own, complaint))
        if complaints := [found for _, found in shares if found is not None]:
            raise InputError(min(complaints)[1])
        return [shares[index % self.size][0][index // self.size] for index in range(len(items))]

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1 and not self._is_simulated:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def collect_on_first(self, value: T) -> list[T]:
        """On rank 0, every rank's value in rank order. Elsewhere, nothing."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1 and not self._is_simulated:
            dist.gather_object(value, values or None, dst=0, group=self._hosts)
        return values

    def any(self, flag: bool) -> bool:
        return self.start_vote(flag)()

    def start_vote(self, flag: bool) -> Callable[[], bool]:
        """Returns at once, with a function that waits for the votes and tells whether any rank's flag was set."""
        if self.size == 1:
            return lambda: flag
        votes = torch.tensor([int(flag)])
        counting = dist.all_reduce(votes, group=self._hosts, async_op=True)

        def outcome() -> bool:
            counting.wait()
            return bool(votes.numpy()[0])

        return outcome

    def ranks_a_node(self) -> int:
        """As torchrun tells. Of unequal nodes, a number that divides them all."""
        return math.gcd(*self.collect(int(os.environ.get("LOCAL_WORLD_SIZE", self.size))))

    def barrier(self) -> None:
        self.any(False)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _choose_device(wanted: str) -> torch.device:
    if wanted in ("cpu", "meta"):
        return torch.device(wanted)
    if wanted not in ("auto", "cuda"):
        raise InputError(f"device must be auto, cpu or cuda, not '{wanted}'")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    user_chose_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    if gpus >= needed and not (wanted == "auto" and user_chose_gloo):
        return torch.device("cuda", local_rank)
    shortage = f"{needed} processes on this node need a GPU each, and it has {gpus}"
    if wanted == "cuda":
        raise InputError(shortage)
    if 0 < gpus < needed and local_rank == 0:
        warnings.warn(f"{shortage}: running on the CPU", stacklevel=2)
    return torch.device("cpu")
