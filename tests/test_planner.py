import json

import pytest
import torch

from benchmarks.report import estimates_for, grid_of
from tests.support.processes import on_ranks
from tests.support.runs import ROOT, cli, config
from vit2d.engine import commands
from vit2d.engine.assembly import Blueprint
from vit2d.engine.config.loading import load_config
from vit2d.engine.planner import Hardware, plan, recommend
from vit2d.engine.trainer import Trainer


def test_estimates_match_the_recorded_benchmark():
    results = json.loads((ROOT / "docs/figures/speed.json").read_text())
    checked = 0
    for workload in results["workloads"].values():
        estimates = {(one.rows, one.cols, one.mode): one for one in estimates_for(workload, results["processes"])}
        for name, record in workload["contenders"].items():
            if grid := grid_of(name.removesuffix(", saving memory")):
                estimate = estimates[*grid, "saving" if "saving" in name else "fast"]
                assert estimate.bytes_sent == pytest.approx(max(record["bytes"]), rel=0.05), name
                assert estimate.memory == pytest.approx(record["memory"], rel=0.15), name
                checked += 1
    assert checked == 21


def choice(settings, processes=8):
    settings = load_config("vit_large.yaml", settings.split())
    return recommend(
        plan(Blueprint.for_training(settings).outline(), settings, processes, Hardware.of(settings.parallel))
    )


def test_the_choice_follows_the_workload():
    plain = choice("train.batch_size=8192 train.accumulation=4")
    assert (plain.replicas, plain.rows, plain.cols) == (8, 1, 1)
    assert choice("train.batch_size=2 model.img_size=1024 parallel.bandwidth_gbit=3600").cols >= 4
    tight = choice("train.batch_size=8 parallel.device_memory_gb=2")
    assert tight.rows * tight.cols > 1 and tight.memory < 2e9
    kept, offloaded = (choice(f"train.batch_size=2 parallel.offload={flag}", 1) for flag in (False, True))
    assert offloaded.memory < kept.memory / 2 and offloaded.host_memory == pytest.approx(16 * 305e6, rel=0.01)


def test_the_command_needs_no_data_or_devices(capsys):
    status, output, _ = cli(capsys, "plan", "--config", "vit_base.yaml", "--nproc", 6)
    assert status == 0 and all(
        grid in output for grid in ("2x3", "3x2", "6x1", "1x6", "6 replicas of 1x1", "Recommended")
    )
    status, _, errors = cli(capsys, "plan", "--config", "vit_base.yaml", "--nproc", 2, "--memory-gb", 1)
    assert status == 1 and "no grid fits" in errors


def automatic_grid(output):
    trainer = Trainer(
        config(
            output,
            "parallel.grid=auto train.batch_size=1 model.embed_dim=1536 model.num_heads=12 parallel.bandwidth_gbit=1",
        )
    )
    return str(trainer.model.grid)


def test_grid_auto_takes_the_planners_choice(tmp_path):
    assert on_ranks(2, automatic_grid, tmp_path) == ["1x2", "1x2"]


def test_running_out_of_memory_points_to_the_planner(monkeypatch, capsys):
    monkeypatch.setattr(commands, "Trainer", lambda _: torch.empty(2**60, dtype=torch.uint8))
    status, _, errors = cli(capsys, "train", "--config", "quickstart.yaml")
    assert status == 1 and errors.startswith("error: out of memory. `vit2d plan")
