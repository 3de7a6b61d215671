"""The GPU benchmark's tiny form, so that the real one works when it is needed."""

import time
from dataclasses import replace

import pytest

from benchmarks import gpu
from benchmarks.contenders import Workload

TINY = Workload("tiny", "vit_base_2d_patch16_224", 4, gpu.TINY, precision="bf16")


@pytest.mark.slow
def test_each_kind_of_entry_gives_a_row_and_another_loss_than_timms_is_a_problem():
    entries = {entry.name: entry for entry in gpu.entries("cpu", 2, TINY, replace(TINY, title="large"))}
    kinds = ["timm, eager", "vit2d, eager", "one rank of 2x2, eager", "vit2d 1x2, eager", "vit2d, compiled"]
    kinds.append("train.py, selective recomputation")
    chosen = [entries[f"tiny, {kind}"] for kind in kinds]
    other = replace(TINY, overrides=gpu.TINY | {"num_classes": 20})
    chosen.append(replace(gpu.entries("cpu", 1, other, other)[1], name="wrong"))
    table, problems = gpu.measure(chosen, "cpu", 1e9, deadline=time.monotonic() + 600)
    assert [line.split(" | ")[0] for line in table.splitlines()[2:]] == [f"| {entry.name}" for entry in chosen]
    assert [problem.partition(" is ")[0] for problem in problems] == ["wrong: its loss"]
