"""The processes of a job: starting torch.distributed, making process groups, and collectives between the hosts."""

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
from .devices import choose_device, device_identity, use_expandable_segments
from .rendezvous import meet
from .torch_internals import process_groups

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
        on_gpu = self.device.type == "cuda"
        dist.init_process_group(
            _GPU_BACKENDS if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=self.size,
            timeout=self.timeout,
            device_id=self.device if on_gpu else None,
        )

    def host_group(self, purpose: str) -> dist.ProcessGroup | None:
        """Returns a gloo group of all ranks, which never waits for a GPU, or None without peers. All ranks call it."""
        if not self.has_peers:
            return None
        description = _group_description(purpose, self.timeout)
        group: object = _existing_group(description)
        if group is None:
            group = dist.new_group(backend="gloo", timeout=self.timeout, group_desc=description)
        assert isinstance(group, dist.ProcessGroup)
        return group

    def whole_group(self) -> dist.ProcessGroup:
        """Returns the default group, with this world's timeout."""
        self.connect()
        group = cast(dist.ProcessGroup, dist.group.WORLD)
        if not self.is_simulated:
            group.set_timeout(self.timeout)
        return group

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 and broadcasts its result. An InputError or OSError is raised on every rank."""
        if not self.has_peers:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome = [work(), None]
            except (InputError, OSError) as error:
                outcome = [None, str(error)]
        dist.broadcast_object_list(outcome, src=0, group=self._hosts)
        result, message = outcome
        if message is not None:
            raise InputError(message)
        return result

    def on_first_rank_without_limit(self, work: Callable[[], T]) -> T:
        """Does what `on_first_rank` does, for work that may outlast the timeout, such as a download."""
        if not self.has_peers:
            return work()
        outcome = ThreadPoolExecutor(max_workers=1).submit(work if self.rank == 0 else cast(Any, lambda: None))
        is_running = True
        while is_running:
            unfinished = wait([outcome], self.timeout.total_seconds() / 10).not_done
            is_running = self.any(bool(unfinished))
        return self.on_first_rank(outcome.result)

    def share_out(self, work: Callable[[S], T], items: Sequence[S]) -> list[T]:
        """Divides `items` among the ranks, and returns every result in order on each of them.

        The InputError of the earliest item that has one is raised on every rank.
        """
        if not self.has_peers:
            return [work(item) for item in items]
        own_results: list[T] = []
        own_failure = None
        for index in range(self.rank, len(items), self.size):
            try:
                own_results.append(work(items[index]))
            except InputError as error:
                own_failure = (index, str(error))
                break
        reports = self.collect((own_results, own_failure))
        failures = [failure for _, failure in reports if failure is not None]
        if failures:
            _, message = min(failures)
            raise InputError(message)
        results_by_rank = [results for results, _ in reports]
        return [results_by_rank[index % self.size][index // self.size] for index in range(len(items))]

    def raise_together(self, own: Exception | None) -> NoReturn:
        """Raises an error on every rank. All call this once any has one, and pass their own error or None."""
        message = None
        if isinstance(own, InputError):
            message = str(own)
        elif own is not None:
            message = f"rank {self.rank} met {type(own).__name__}: {own}"
        first_message = next(found for found in self.collect(message) if found is not None)
        if own is None or isinstance(own, InputError):
            raise InputError(first_message)
        raise own

    def collect(self, value: T) -> list[T]:
        """All-gathers a Python object: returns every rank's value, in rank order."""
        values = [value] * self.size
        if self.has_peers:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def collect_on_first(self, value: T) -> list[T]:
        """Gathers a Python object: returns every rank's value in rank order on rank 0, and an empty list elsewhere."""
        if not self.has_peers:
            return [value]
        values = [value] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self._hosts)
        return values

    def any(self, flag: bool) -> bool:
        """Returns whether any rank's flag is set."""
        return self.start_vote(flag)()

    def start_vote(self, flag: bool) -> Callable[[], bool]:
        """Starts `any` without waiting. Returns a function that waits for its result."""
        if not self.has_peers:
            return lambda: flag
        votes = torch.tensor([int(flag)])
        work = dist.all_reduce(votes, group=self._hosts, async_op=True)

        def wait_for_votes() -> bool:
            work.wait()
            return bool(votes.numpy()[0])

        return wait_for_votes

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
        """Returns torchrun's number of ranks per node. For unequal nodes, it is their greatest common divisor."""
        return math.gcd(*self.collect(int(os.environ.get("LOCAL_WORLD_SIZE", self.size))))

    def barrier(self) -> None:
        self.any(False)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def lost_contact(error: BaseException) -> str | None:
    """Returns the words of a gloo or NCCL error that say that a peer is dead or silent, or None for other errors."""
    if not isinstance(error, RuntimeError):
        return None
    found = _LOST_PEER.search(str(error))
    return found[0].lower() if found else None


def subgroup(purpose: str, ranks: list[list[int]], timeout: timedelta) -> dist.ProcessGroup:
    """Returns this rank's group among `ranks`, which lists all ranks of the job. Every rank calls this."""
    description = _group_description(f"{purpose} of {len(ranks[0])} from {ranks[0][:2]}", timeout)
    group: object = _existing_group(description)
    if group is None and getattr(dist.group.WORLD, "bound_device_id", None) is not None:
        # NCCL then makes all the groups in one call.
        group = dist.split_group(split_ranks=ranks, timeout=timeout, group_desc=description)
    elif group is None:
        group, _ = dist.new_subgroups_by_enumeration(ranks, timeout=timeout, group_desc=description)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _group_description(purpose: str, timeout: timedelta) -> str:
    return f"vit2d {purpose}, {timeout.total_seconds():g} s"


def _existing_group(description: str) -> dist.ProcessGroup | None:
    """Returns the group if the job has made it before. Each holds threads and sockets, or NCCL's buffers, for good."""
    return next((group for group in process_groups() if group.group_desc == description), None)
