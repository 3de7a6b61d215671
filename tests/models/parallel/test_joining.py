"""How ranks find each other and choose their devices."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.runs import train
from vit2d.models import InputError
from vit2d.models.parallel import cuda_driver
from vit2d.models.parallel.devices import choose_device
from vit2d.models.parallel.rendezvous import meet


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


@pytest.fixture
def third_of_four_with_one_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(cuda_driver, "_DEVICE_FILES", tmp_path)
    for name, value in {"LOCAL_RANK": "2", "SLURM_LOCALID": "2", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("third_of_four_with_one_gpu")
def test_a_slurm_task_takes_its_one_gpu_only_if_it_can_reach_the_others(tmp_path):
    (tmp_path / "nvidia2").touch()
    for locked in (0, 1, 3):
        (tmp_path / f"nvidia{locked}").symlink_to(tmp_path / f"behind-{locked}")
    with pytest.raises(InputError, match=r"confined to one GPU.*Use --gpus-per-node 4"):
        choose_device("auto")
    for locked in (0, 1, 3):
        (tmp_path / f"behind-{locked}").touch()
    assert choose_device("auto") == torch.device("cuda", 0)


@pytest.mark.usefixtures("third_of_four_with_one_gpu")
def test_too_few_gpus_are_refused_and_the_cpu_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")  # whose ranks all see the same GPU
    with pytest.raises(InputError, match=r"4 processes .* it has 1\. Start 1\. .*parallel\.device=cpu"):
        choose_device("auto")
    assert choose_device("cpu") == torch.device("cpu")


def held_after_each_run(folder):
    held = []
    for number in range(3):
        train(folder / str(number), "parallel.grid=2x1 parallel.token_split=2 train.max_steps=1")
        gc.collect()
        held.append((dist.get_pg_count(), len(os.listdir("/proc/self/fd"))))
    return held


@pytest.mark.slow
def test_runs_in_one_job_leave_no_groups_or_descriptors_behind(ranks, tmp_path):
    for first, _, third in ranks(2, held_after_each_run, tmp_path):
        assert third == first
