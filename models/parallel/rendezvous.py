"""Ranks find each other in a store that may have outlived earlier attempts, with the dead ranks' addresses in it."""

import time
from datetime import timedelta

import torch.distributed as dist

from ..errors import InputError, some_of
from .devices import conflict_among

_ATTEMPTS = "vit2d/attempts"
_POLL_SECONDS = 0.05


def meet(store: dist.Store, rank: int, size: int, device: str, patience: timedelta) -> dist.Store:
    """A part of the store that no earlier attempt has used, once all ranks are there and their devices agree.

    Nodes do not agree on how often they have restarted, so rank 0 numbers the attempts.
    """
    deadline = time.monotonic() + patience.total_seconds()
    if rank == 0:
        room = _room(store, store.add(_ATTEMPTS, 1), size)
        room.set("device/0", device)
        _admit(room, size, deadline)
    else:
        room = _enter(store, rank, size, device, deadline)
    if complaint := room.get("complaint").decode():
        raise InputError(complaint)
    return room


def _room(store: dist.Store, attempt: int, size: int) -> dist.Store:
    return dist.PrefixStore(f"attempt {attempt} of {size} ranks", store)


def _admit(room: dist.Store, size: int, deadline: float) -> None:
    keys = [f"device/{rank}" for rank in range(size)]
    while not room.check(keys):
        if time.monotonic() > deadline:
            absent = [str(rank) for rank, key in enumerate(keys) if not room.check([key])]
            room.set("complaint", f"the job did not start: of its {size} ranks, {some_of(absent)} never came")
            return
        time.sleep(_POLL_SECONDS)
    room.set("complaint", conflict_among([value.decode() for value in room.multi_get(keys)]))


def _enter(store: dist.Store, rank: int, size: int, device: str, deadline: float) -> dist.Store:
    """An attempt is over if it had its verdict before this process came, or if rank 0 begins another."""
    seen, room, is_open = 0, store, False
    while time.monotonic() < deadline:
        if (attempt := store.add(_ATTEMPTS, 0)) != seen:
            seen, room = attempt, _room(store, attempt, size)
            is_open = not room.check(["complaint"])
            if is_open:
                room.set(f"device/{rank}", device)
        if is_open and room.check(["complaint"]):
            return room
        time.sleep(_POLL_SECONDS)
    raise InputError(f"the job did not start: not all of its {size} ranks came")
