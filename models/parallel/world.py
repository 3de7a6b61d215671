"""The processes of a job: joining them, choosing their device, and agreeing on small things."""

import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from ..errors import InputError
from .cpu import key_kernel_cache_by_processor, tune_for_cpu
from .cuda_allocator import use_expandable_segments
from .devices import choose_device, device_identity
from .groups import host_group
from .rendezvous import meet

S = TypeVar("S")
T = TypeVar("T")
DEFAULT_TIMEOUT = 600.0
_GPU_BACKENDS = "cpu:gloo,cuda:nccl"
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out|Application timeout|Socket (closed|Timeout)|Failed to recv"
    r"|remote process exit|ncclRemoteError|NCCL communicator was aborted|collective operation timeout"
)


class World:
    """Joins the processes that torchrun started. A process without a launcher is a world of one.

    If the program has started torch.distributed with the `fake` backend for CPU tensors, the world `is_simulated`:
    this process plays one rank of many. It does the hosts' shared work alone, and takes its peers to agree with it.
    """

    def __init__(self, device: str = "auto", timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = timedelta(seconds=timeout)
        self.device = choose_device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            use_expandable_segments(self.device)
        elif self.device.type == "cpu":
            tune_for_cpu()
            key_kernel_cache_by_processor()
        self.size = 1 if self.device.type == "meta" else process_count()
        self.rank = 0
        self.is_simulated = False
        if self.size > 1:
            self.connect()
            self.rank = dist.get_rank()
            self.is_simulated = "cpu:fake" in dist.get_backend_config()
        self.has_peers = self.size > 1 and not self.is_simulated
        # Each gloo group costs a socket for every pair of ranks, and a GPU job's default group has one to spare.
        has_idle_gloo = self.has_peers and dist.get_backend() == _GPU_BACKENDS
        self._hosts = dist.group.WORLD if has_idle_gloo else self.host_group("hosts")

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
            store = meet(store, rank, self.size, device_identity(self.device), patience)
        backend, bound_to = (_GPU_BACKENDS, self.device) if self.device.type == "cuda" else ("gloo", None)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=self.size, timeout=self.timeout, device_id=bound_to
        )

    def host_group(self, purpose: str) -> dist.ProcessGroup | None:
        """Returns a group of all ranks whose collectives never wait for the device, or None without peers."""
        return host_group(purpose, self.timeout) if self.has_peers else None

    def whole_group(self) -> dist.ProcessGroup:
        """Returns the default group, with this world's timeout."""
        self.connect()
        group = cast(dist.ProcessGroup, dist.group.WORLD)
        if not self.is_simulated:
            group.set_timeout(self.timeout)
        return group

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 and gives every rank its result, or its complaint."""
        if not self.has_peers:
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

    def on_first_rank_without_limit(self, work: Callable[[], T]) -> T:
        """For work that may outlast the timeout, such as a download."""
        if not self.has_peers:
            return work()
        outcome = ThreadPoolExecutor(max_workers=1).submit(work if self.rank == 0 else cast(Any, lambda: None))
        while self.any(bool(wait([outcome], self.timeout.total_seconds() / 10).not_done)):
            pass
        return self.on_first_rank(outcome.result)

    def share_out(self, work: Callable[[S], T], items: Sequence[S]) -> list[T]:
        """Each rank works on some of the items. All get every result in order, or the earliest item's complaint."""
        if not self.has_peers:
            return [work(item) for item in items]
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

    def raise_together(self, own: Exception | None) -> NoReturn:
        """Every rank calls this once any has an error. Those without one raise the first one's text."""
        text = None
        if own is not None:
            text = str(own) if isinstance(own, InputError) else f"rank {self.rank} met {type(own).__name__}: {own}"
        first = next(found for found in self.collect(text) if found is not None)
        raise InputError(first) if own is None or isinstance(own, InputError) else own

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.has_peers:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def collect_on_first(self, value: T) -> list[T]:
        """On rank 0, every rank's value in rank order. Elsewhere, nothing."""
        if not self.has_peers:
            return [value]
        values = [value] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self._hosts)
        return values

    def any(self, flag: bool) -> bool:
        return self.start_vote(flag)()

    def start_vote(self, flag: bool) -> Callable[[], bool]:
        """Returns at once, with a function that waits for the votes and tells whether any rank's flag was set."""
        if not self.has_peers:
            return lambda: flag
        votes = torch.tensor([int(flag)])
        counting = dist.all_reduce(votes, group=self._hosts, async_op=True)

        def outcome() -> bool:
            counting.wait()
            return bool(votes.numpy()[0])

        return outcome

    def start_collect(self, number: int) -> Callable[[], list[int]]:
        """Posts a number without waiting. Returns a function that waits for every rank's, in rank order."""
        if not self.has_peers:
            return lambda: [number] * self.size
        numbers = torch.zeros(self.size, dtype=torch.int64)
        numbers[self.rank] = number
        work = dist.all_reduce(numbers, group=self._hosts, async_op=True)

        def wait_for_numbers() -> list[int]:
            work.wait()
            return numbers.numpy().tolist()

        return wait_for_numbers

    def ranks_per_node(self) -> int:
        """As torchrun tells. Of unequal nodes, a number that divides them all."""
        return math.gcd(*self.collect(int(os.environ.get("LOCAL_WORLD_SIZE", self.size))))

    def barrier(self) -> None:
        self.any(False)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def lost_contact(error: BaseException) -> str | None:
    """If this is gloo's or NCCL's way to say that a peer is dead or silent: the words that say so."""
    found = _LOST_PEER.search(str(error)) if isinstance(error, RuntimeError) else None
    return found[0].lower() if found else None
