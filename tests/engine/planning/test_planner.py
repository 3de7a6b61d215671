from unittest.mock import patch

import pytest
import torch

from tests.support.counting import peak_allocated, traced
from tests.support.pool import on_grids
from tests.support.runs import cli, prepared
from vit2d import models
from vit2d.engine.assembly import Blueprint
from vit2d.engine.cli import commands
from vit2d.engine.config import load_config
from vit2d.engine.planning import Hardware, estimate_for, plan, recommend
from vit2d.models.parallel import local
from vit2d.models.parallel.cpu import exchange


@pytest.mark.parametrize("memory", ["fast", "saving"])
@on_grids("2x2", slow=["1x4", "4x1"])
def test_estimates_match_a_measured_step(grid, memory):
    sizes = {"embed_dim": 128, "num_heads": 4, "depth": 4, "img_size": 32, "num_classes": 10}
    settings = {"model": {"name": "vit_micro_2d_patch4_8", **sizes}, "train": {"batch_size": 16}}
    model = models.create_model("vit_micro_2d_patch4_8", grid=grid, memory=memory, **sizes)
    optimizer, sent, post = torch.optim.AdamW(model.parameters(), fused=True), [], exchange._post

    def counting(outgoing, incoming, group, tag):
        sent.append(sum(piece.nbytes for peer, piece in enumerate(outgoing) if peer != group.rank()))
        return post(outgoing, incoming, group, tag)

    def step():
        model(grid.split(torch.ones(16, 3, 32, 32)).clone()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    state = 3 * sum(local(parameter).nbytes for parameter in model.parameters())
    with patch.object(exchange, "_post", counting), traced(profile_memory=True) as trace:
        step()
    estimate = estimate_for(model, load_config(None, given=settings))
    assert estimate.bytes_sent == pytest.approx(sum(sent), rel=0.05)
    assert estimate.memory == pytest.approx(max(grid.world.collect(state + peak_allocated(trace))), rel=0.15)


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
    wide = "model.embed_dim=1536 model.num_heads=12 parallel.bandwidth_gbit=1"
    return str(prepared(output, f"parallel.grid=auto train.batch_size=1 {wide}").network.grid)


@pytest.mark.slow
def test_grid_auto_takes_the_planners_choice(ranks, tmp_path):
    assert ranks(2, automatic_grid, tmp_path) == ["1x2", "1x2"]


def test_running_out_of_memory_points_to_the_planner(monkeypatch, capsys):
    monkeypatch.setattr(commands, "run_config", lambda _: torch.empty(2**60, dtype=torch.uint8))
    status, _, errors = cli(capsys, "train", "--config", "quickstart.yaml")
    assert status == 1 and errors.startswith("error: out of memory. `vit2d plan")
