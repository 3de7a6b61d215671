"""Loss scaling, LAMB's collectives, and optimizer state across a change of settings."""

import math
from typing import get_args
from unittest.mock import patch

import pytest
import torch

from tests.support.counting import collective_calls, traced
from tests.support.pool import on_grids
from tests.support.reference import AWKWARD
from tests.support.runs import config, losses, metrics, train, train_each
from vit2d.engine.config import OptimizerConfig
from vit2d.engine.training.optimization import LossScale, Optimization
from vit2d.engine.training.optimizers import OPTIMIZERS, ShardOptimizer
from vit2d.models import VisionTransformer2D
from vit2d.models.parallel import local

FP16 = "train.precision=fp16 train.initial_scale=1024"


def overflow_on_one_rank(output, settings):
    update, changed = Optimization.update, []

    def watched(self, step, wants_norm):
        weight = self.slots[0].parameter  # a matrix
        if step in (1, 3) and torch.distributed.get_rank() == 3:
            local(weight.grad).view(-1)[0] = math.inf
        state = [local(tensor) for tensor in (weight, *self.optimizer.tensors().values())]
        before = [tensor.clone() for tensor in state]
        norm = update(self, step, wants_norm)
        changed.append(not all(map(torch.equal, before, state)))
        return norm

    with patch.object(Optimization, "update", watched):
        train(output, f"{FP16} {settings} train.max_steps=3")
        train(output, f"{FP16} {settings} train.max_steps=4")
    return changed


@pytest.mark.parametrize(
    "settings", ["", "optimizer.name=adamw parallel.transport=native", "optimizer.name=lamb", "optimizer.name=muon"]
)
def test_all_ranks_skip_an_fp16_overflow_that_one_sees(ranks, tmp_path, settings):
    assert ranks(4, overflow_on_one_rank, tmp_path, settings) == [[False, True, False, True]] * 4
    assert [(r["loss_scale"], r["skipped_steps"]) for r in metrics(tmp_path)] == [
        (512, 1),
        (512, 1),
        (256, 2),
        (256, 2),
    ]


def test_the_scale_doubles_after_2000_good_steps():
    scale = LossScale(8, torch.device("cpu"), good_steps=1998)
    assert [(scale.adjust(torch.tensor(False)), scale.scale.item())[1] for _ in range(3)] == [8, 16, 16]


@pytest.mark.slow
def test_more_rows_bring_fp16_no_nearer_to_overflow(ranks, tmp_path):
    """One process skips steps until the scale is just low enough. A factor of the rows would cost two more."""
    settings = "train.precision=fp16 train.initial_scale=1048576 train.max_steps=9 train.batch_size=4 optimizer.lr=0"
    train(tmp_path / "one", settings)
    ranks(4, train_each, tmp_path, {"four": f"{settings} parallel.grid=4x1"})
    one, four = (metrics(tmp_path / name)[-1]["skipped_steps"] for name in ("one", "four"))
    assert 0 < one < 9
    assert four <= one


@pytest.mark.parametrize(("steps", "message"), [(3, "overflowed in all 3 steps"), (21, "every one of the 20 steps")])
def test_a_run_that_skips_every_step_says_so(tmp_path, capsys, steps, message):
    train(tmp_path, f"train.precision=fp16 train.initial_scale=1e30 train.epochs=5 train.max_steps={steps}")
    assert message in capsys.readouterr().err


@on_grids("2x2", "1x2 on 4")
def test_lamb_takes_two_collectives_with_clipping(grid, tmp_path):
    model = VisionTransformer2D(grid=grid, **AWKWARD)
    optimization = Optimization(model, config(tmp_path, "optimizer.name=lamb optimizer.layer_decay=0.5"), 1, 1)
    model(torch.ones(2, 3, 12, 12)).sum().backward()
    with traced() as trace:
        optimization.update(1, wants_norm=True)
    assert collective_calls(trace) == 2


def test_another_optimizer_starts_afresh_with_a_notice(tmp_path, capsys):
    train(tmp_path, "train.max_steps=2")
    trainer = train(tmp_path, "train.max_steps=5 optimizer.name=adamw checkpoint.allow_changes=optimizer.name")
    assert "from sgd, has no state that adamw can use for 32 of 32 parameters" in capsys.readouterr().out
    assert trainer.optimization.tensors()["optimizer.head.weight.step"] == 3


def test_lamb_takes_over_adams_moments(tmp_path, capsys):
    train(tmp_path, "train.max_steps=2 optimizer.name=adamw")
    trainer = train(tmp_path, "train.max_steps=5 optimizer.name=lamb checkpoint.allow_changes=optimizer.name")
    assert "afresh" not in capsys.readouterr().out
    assert trainer.optimization.tensors()["optimizer.head.weight.step"] == 5


def test_a_change_to_fp16_starts_at_the_initial_scale(tmp_path, capsys):
    train(tmp_path, "train.max_steps=2 train.initial_scale=1024")
    train(tmp_path, f"train.max_steps=3 {FP16} checkpoint.allow_changes=train.precision")
    assert metrics(tmp_path)[-1]["loss_scale"] == 1024
    assert "the loss scale starts at 1024" in capsys.readouterr().out


def test_the_table_and_the_schema_name_the_same_optimizers():
    assert set(OPTIMIZERS) == set(get_args(OptimizerConfig.model_fields["name"].annotation))


class Signum(ShardOptimizer):
    """Steps against the sign of the gradients' running sum."""

    def init_state(self, shard):
        return {"total": torch.zeros_like(shard)}

    def update_group(self, group, parameters, found_inf):
        for parameter in parameters:
            total = self.state[parameter]["total"].add_(local(parameter.grad))
            local(parameter).sub_(group["lr"] * total.sign())


def test_an_optimizer_of_two_methods_trains_and_resumes(tmp_path, monkeypatch):
    train(tmp_path / "sgd", "train.max_steps=4")
    monkeypatch.setitem(OPTIMIZERS, "sgd", Signum)
    train(tmp_path / "whole", "train.max_steps=4")
    train(tmp_path / "resumed", "train.max_steps=2")
    train(tmp_path / "resumed", "train.max_steps=4")
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole")
    assert losses(tmp_path / "whole") != losses(tmp_path / "sgd")
