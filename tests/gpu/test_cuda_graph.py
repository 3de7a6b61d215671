"""`train.cuda_graph` on the simulated GPU. test_cuda.py has the test that also runs on real ones."""

from unittest.mock import patch

import pytest
import torch

from tests.support.fake_cuda import compare_nccl_logs
from tests.support.runs import losses, metrics, prepared, train
from tests.support.tasks import TASKS
from tests.support.tasks import settings as task_settings
from vit2d.engine.training.optimization import Optimization
from vit2d.models import InputError
from vit2d.models.layers import DropPath

from .test_simulated_jobs import JOBS, waits_in_steady_steps

RECIPE = "model.drop_path_rate=0.3 train.ema_decay=0.9 train.eval_every_steps=2"
MIXED = "augment.mixup=0.5 augment.random_erasing=0.5"
ADAM = "optimizer.lr=0.003 optimizer.eps=1e-3"


def counting_replays(output, settings, given):
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as replay:
        train(output, settings, **given)
    return replay.call_count


def assert_same_records(found, expected):
    for one, other in zip(metrics(found), metrics(expected), strict=True):
        names = [name for name in other if name.endswith(("loss", "norm", "lr", "scale"))]
        assert [one[name] for name in names] == pytest.approx([other[name] for name in names], rel=1e-4)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(
    ("settings", "world"),
    [
        (f"{MIXED} {ADAM} optimizer.name=adamw optimizer.layer_decay=0.8 parallel.grid=2x2 parallel.overlap=2", 4),
        (f"{ADAM} optimizer.name=muon train.accumulation=2 train.recompute=true model.patch_drop_rate=0.3", 1),
    ],
    ids=["2x2", "Muon"],
)
def test_replays_have_the_ordinary_losses_across_a_validation_a_short_batch_and_a_resume(
    simulator, tmp_path, settings, world
):
    """An epoch has four whole batches and a short one. Each start replays once more, to check."""
    settings = f"{RECIPE} {settings} train.max_steps=7"
    assert simulator(counting_replays, tmp_path / "ordinary", settings, {}, world=world) == 0
    graphed = f"{settings} train.cuda_graph=true"
    if world == 1:  # a rank whose peers are simulated saves nothing
        assert simulator(counting_replays, tmp_path / "graph", f"{graphed} train.max_steps=2", {}) == 1 + 2
        assert simulator(counting_replays, tmp_path / "graph", graphed, {}) == 1 + 4
    else:
        assert simulator(counting_replays, tmp_path / "graph", graphed, {}, world=world) == 1 + 6
    assert_same_records(tmp_path / "graph", tmp_path / "ordinary")


@pytest.mark.slow
@pytest.mark.parametrize("task", [task for task in TASKS if task != "classification"])
def test_each_task_can_be_replayed(simulator, tmp_path, task):
    given = task_settings(task, train=24, val=8) | {"model": {"img_size": 12}}
    for flag in (False, True):
        simulator(counting_replays, tmp_path / str(flag), f"train.epochs=1 train.cuda_graph={flag}", given)
    assert_same_records(tmp_path / "True", tmp_path / "False")


@pytest.mark.slow
def test_fp16_skips_its_overflows_and_each_image_size_is_captured(simulator, tmp_path):
    settings = "train.precision=fp16 train.initial_scale=1048576 train.image_sizes=[4,8] train.drop_last=true"
    assert simulator(counting_replays, tmp_path / "graph", f"{settings} train.cuda_graph=true", {}) == 2 + 8
    simulator(counting_replays, tmp_path / "ordinary", settings, {})
    skipped = [[record["skipped_steps"] for record in metrics(tmp_path / name)] for name in ("graph", "ordinary")]
    assert skipped[0] == skipped[1]
    assert 0 < skipped[0][-1] < 8
    assert losses(tmp_path / "graph") == pytest.approx(losses(tmp_path / "ordinary"), abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_ranks_capture_their_collectives_in_one_order_and_never_wait(simulator, tmp_path, job):
    for rank in range(4):
        place = {"world": 4, "rank": rank, "log": tmp_path, "values": rank == 3}
        settings = f"{JOBS[job]} train.cuda_graph=true"
        assert simulator(waits_in_steady_steps, tmp_path / str(rank), settings, **place) == {3: {}, 4: {}}
    assert compare_nccl_logs(tmp_path) > 100


def train_with_a_value_left_in_the_graph(output, which):
    def masks(self, x, key):
        factors = torch.stack([x.new_full((), factor) for factor in self._factors_on_host(len(x), *key)])
        return self._latest._replace(factors=factors)

    def rates(self, step):
        return [group | {"lr": 0.01 * step**2} for group in self.optimizer.param_groups]

    mistakes = {"masks": (DropPath, "_mask", masks), "rates": (Optimization, "_groups_at", rates)}
    with patch.object(*mistakes[which]):
        train(output, "model.drop_path_rate=0.5 train.cuda_graph=true")


@pytest.mark.parametrize("which", ["masks", "rates"])
def test_a_replay_that_differs_stops_the_run_at_its_start(simulator, tmp_path, which):
    with pytest.raises(RuntimeError, match="InputError: a replay of step 1 differs from the ordinary step"):
        simulator(train_with_a_value_left_in_the_graph, tmp_path, which)
    assert not list(tmp_path.glob("checkpoints/step*"))


def test_what_cannot_be_captured_is_refused(simulator, tmp_path):
    with pytest.raises(InputError, match="it needs a GPU"):
        prepared(tmp_path, "train.cuda_graph=true")
    for setting, reason in {"model.drop_rate=0.1": "dropout", "parallel.offload=true": "offload"}.items():
        with pytest.raises(RuntimeError, match=f"InputError: this run cannot use train.cuda_graph: .*{reason}"):
            simulator(prepared, tmp_path, f"train.cuda_graph=true {setting}", values=False)
