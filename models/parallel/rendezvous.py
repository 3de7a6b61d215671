"""The ranks' rendezvous, in a store that may still hold the addresses of an earlier attempt's dead ranks."""

import time
from datetime import timedelta

import torch.distributed as dist

from ..errors import InputError, some_of
from .devices import conflict_among

_ATTEMPTS = "vit2d/attempts"
_VERDICT = "verdict"  # why the job cannot start, or an empty string if it can
_POLL_SECONDS = 0.05


def meet(store: dist.Store, rank: int, size: int, device: str, timeout: timedelta) -> dist.Store:
    """Waits for all ranks, checks their devices, and returns a part of `store` that no earlier attempt has used.

    Nodes do not agree on how often they have restarted, so rank 0 numbers the attempts.
    """
    deadline = time.monotonic() + timeout.total_seconds()
    if rank == 0:
        attempt_store = _attempt_store(store, store.add(_ATTEMPTS, 1), size)
        attempt_store.set("device/0", device)
        attempt_store.set(_VERDICT, _wait_for_ranks(attempt_store, size, deadline))
    else:
        attempt_store = _join_attempt(store, rank, size, device, deadline)
    problem = attempt_store.get(_VERDICT).decode()
    if problem:
        raise InputError(problem)
    return attempt_store


def _attempt_store(store: dist.Store, attempt: int, size: int) -> dist.Store:
    return dist.PrefixStore(f"attempt {attempt} of {size} ranks", store)


def _wait_for_ranks(attempt_store: dist.Store, size: int, deadline: float) -> str:
    """Waits until every rank has posted its device, and returns the verdict."""
    keys = [f"device/{rank}" for rank in range(size)]
    while not attempt_store.check(keys):
        if time.monotonic() > deadline:
            absent = [str(rank) for rank, key in enumerate(keys) if not attempt_store.check([key])]
            return f"the job did not start: of its {size} ranks, {some_of(absent)} never came"
        time.sleep(_POLL_SECONDS)
    return conflict_among([value.decode() for value in attempt_store.multi_get(keys)])


def _join_attempt(store: dist.Store, rank: int, size: int, device: str, deadline: float) -> dist.Store:
    """Posts this rank's device to the current attempt, and returns that attempt's store once it has a verdict.

    An attempt is over if it had its verdict before this process came, or if rank 0 begins another.
    """
    latest_attempt = 0
    joined = None
    while time.monotonic() < deadline:
        attempt = store.add(_ATTEMPTS, 0)
        if attempt != latest_attempt:
            latest_attempt = attempt
            joined = _attempt_store(store, attempt, size)
            if joined.check([_VERDICT]):
                joined = None
            else:
                joined.set(f"device/{rank}", device)
        if joined is not None and joined.check([_VERDICT]):
            return joined
        time.sleep(_POLL_SECONDS)
    raise InputError(f"the job did not start: not all of its {size} ranks came")
