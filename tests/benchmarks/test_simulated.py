"""Tiny forms of the benchmarks on the simulated GPU. They reach into the trainer, and would break unseen."""

import pytest

from benchmarks import gpu_memory, host


@pytest.mark.slow
def test_the_memory_and_the_hosts_time_can_be_measured(simulator):
    ((_, holds),) = gpu_memory.check(simulator, "tiny", gpu_memory.Job("quickstart.yaml", "", (1,), (24,)))
    results = simulator(host.measure, host.TINY, 1, False, values=False, world=4)
    assert holds
    launches = {name: count for name, (_, count) in results.items()}
    assert launches["vit2d 2x2, CUDA graph"] < 10 < launches["vit2d 2x2"]
