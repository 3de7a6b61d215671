"""Checks that the NCCL calls that the ranks of a job logged fit together."""

from collections import Counter, deque
from typing import NamedTuple


class Deadlock(Exception):
    pass


class _Call(NamedTuple):
    communicator: str  # its number, a colon, and its ranks
    name: str  # "messages" for a group of sends and receives
    details: tuple


def compare_nccl_logs(folder):
    """Plays the calls as if each blocked, and returns their number. If that ends, no order of streams can deadlock."""
    queues = {int(path.stem.removeprefix("nccl-")): _calls(path) for path in folder.glob("nccl-*.log")}
    if not queues:
        raise FileNotFoundError(f"{folder} holds no log of NCCL calls")
    completed = 0
    while any(queues.values()):
        if not any(_complete(queues, queue[0].communicator) for queue in queues.values() if queue):
            states = [f"rank {rank}: {queue[0] if queue else 'finished'}" for rank, queue in sorted(queues.items())]
            raise Deadlock("\n  ".join([f"stuck after {completed} collectives:", *states]))
        completed += 1
    return completed


def _calls(path):
    calls = deque()
    messages = []
    for line in path.read_text().splitlines():
        if line == "end":
            if messages:
                calls.append(_Call(messages[0].communicator, "messages", tuple(messages)))
            messages = []
            continue
        communicator, name, *numbers = line.split()
        call = _Call(communicator, name, tuple(map(int, numbers)))
        (messages if name in ("send", "recv") else calls).append(call)
    return calls


def _complete(queues, communicator):
    """Takes the next calls of the communicator's ranks off their queues, if they fit. Returns whether they did."""
    members = [queues.get(int(rank), deque()) for rank in communicator.partition(":")[2].split(",")]
    waiting = {
        place: queue[0] for place, queue in enumerate(members) if queue and queue[0].communicator == communicator
    }
    messages = {place: call for place, call in waiting.items() if call.name == "messages"}
    if messages:
        ready = messages if _all_are_received(messages) else {}
    else:
        ready = waiting if len(waiting) == len(members) and len(set(waiting.values())) == 1 else {}
    for place in ready:
        members[place].popleft()
    return bool(ready)


def _all_are_received(calls):
    sent = Counter()
    received = Counter()
    for place, call in calls.items():
        for message in call.details:
            count, dtype, peer = message.details
            if message.name == "send":
                sent[place, peer, count, dtype] += 1
            else:
                received[peer, place, count, dtype] += 1
    return sent == received
