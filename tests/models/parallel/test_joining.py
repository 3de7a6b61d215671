"""How ranks find each other and choose their devices."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from vit2d.models import InputError
from vit2d.models.parallel.devices import choose_device
from vit2d.models.parallel.meeting import meet


def all_meet(store, devices, late=None, seconds=20):
    def arrive(rank):
        time.sleep(0.3 if rank == late else 0)
        return meet(store, rank, len(devices), devices[rank], timedelta(seconds=seconds))

    with ThreadPoolExecutor(len(devices)) as pool:
        return list(pool.map(arrive, [rank for rank, device in enumerate(devices) if device]))


def test_an_attempt_never_sees_the_keys_of_an_earlier_one():
    store = dist.HashStore()
    for attempt, late in enumerate([None, 0, 2, 0]):
        rooms = all_meet(store, ["the CPU of a"] * 3, late)
        assert not any(room.check(["address"]) for room in rooms)
        rooms[0].set("address", str(attempt))
        assert [int(room.get("address")) for room in rooms] == [attempt] * 3


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (["GPU 1 of a", "the CPU of b"], "rank 0 has a GPU, and rank 1 only the CPU of b"),
        (["GPU 1 of a", "GPU 2 of a", "GPU 2 of a"], "ranks 1 and 2 share GPU 2 of a"),
        (["GPU 1 of a", None, "GPU 2 of a"], "of its 3 ranks, 1 never came"),
    ],
)
def test_ranks_that_cannot_work_together_are_named(devices, message):
    with pytest.raises(InputError, match=message):
        all_meet(dist.HashStore(), devices, seconds=1)


def test_a_task_that_sees_one_gpu_takes_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name, value in {"LOCAL_RANK": "2", "SLURM_LOCALID": "2", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert choose_device("auto") == torch.device("cuda", 0)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")  # whose ranks all see the same GPU
    assert choose_device("auto") == torch.device("cpu")
