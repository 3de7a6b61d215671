"""`vit2d.engine.train`: its result, its messages, the best step, and models of the user's own."""

import logging
import re
import shutil
import subprocess
import sys
from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from tests.support.reference import assert_equal
from tests.support.runs import SAMPLES, cli, config, losses, metrics, write_images
from tests.support.tasks import overrides
from vit2d.engine import Task, train
from vit2d.engine.data import Order
from vit2d.engine.training import trainer as loop
from vit2d.engine.training.cadence import Cadence
from vit2d.models import InputError, LayerNorm2D, ViTBlock2D, ViTHead2D, ViTPatchEmbedding2D, ViTTokenFuser2D
from vit2d.models.atomic import replacing
from vit2d.models.checkpoint import best_checkpoint


def run(output, task="classification", on_log=None, **more):
    return train("quickstart.yaml", overrides(task, output) | more, on_log)


def logged_on_each_rank(output):
    records = []
    return run(output, on_log=records.append), records


def test_every_rank_gets_the_result_and_rank_0_the_records(ranks, tmp_path):
    results, records = zip(*ranks(4, logged_on_each_rank, tmp_path), strict=True)
    assert records == (metrics(tmp_path), [], [], [])
    assert all(result == results[0] for result in results)
    result, last = results[0], metrics(tmp_path)[-1]
    assert (result.folder, result.step, result.finished) == (tmp_path, 6, True)
    assert result.scores == {name: value for name, value in last.items() if name.startswith("val_")}
    assert (tmp_path / "train.log").read_text().count("Finished at step 6") == 1
    assert run(tmp_path) == result  # a finished run tells the same again


@pytest.fixture
def scores(monkeypatch):
    """Validation gives these, one after another."""
    coming = []

    def validate(*_):
        score = coming.pop(0)
        return {"val_loss": score, "val_r2": score, "val_rmse": score, "val_samples": 1}

    monkeypatch.setattr(loop.Trainer, "_validate", validate)
    return coming


def test_early_stopping_counts_across_a_resume_and_names_the_best_step(tmp_path, scores, capsys):
    more = {
        "task.best": "rmse",
        "train.eval_every_steps": 1,
        "train.patience": 3,
        "checkpoint.keep": 1,
        "train.epochs": 3,
    }
    scores += [5.0, 2.0, 3.0, 2.0, 4.0]
    run(tmp_path, "regression", **more, **{"train.max_steps": 3})
    result = run(tmp_path, "regression", **more)
    assert (result.step, result.finished, result.best_step, result.best_score) == (5, True, 2, 2.0)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Best step: 2, with val_rmse 2.0")
    assert best_checkpoint(tmp_path).name == "step-00000002"
    assert run(tmp_path, "regression", **more) == result

    scores += [1.0, 3.0, 2.0, 2.0]
    change = {"task.best": "val_r2", "checkpoint.allow_changes": "task.best"}
    assert run(tmp_path, "regression", **more | change).best_step == 7
    assert best_checkpoint(tmp_path).name == "step-00000007"


def test_a_run_of_the_release_does_not_take_a_new_key_silently(tmp_path):
    old = shutil.copytree(SAMPLES / "format-1/run", tmp_path / "run")
    with pytest.raises(InputError, match=r"task\.balanced_sampling was False and is True"):
        train(old / "config.yaml", {"output": old, "task.balanced_sampling": True})


def test_lopsided_classes_are_pointed_out_and_then_scored_evenly(tmp_path, capsys):
    root = write_images(tmp_path / "data", {"a": 23, "b": 3})
    data = {"data": {"source": "folder", "root": root}, "train.max_steps": 1}
    train("quickstart.yaml", data | {"output": tmp_path / "plain"})
    assert "classes have from 2 to 21 samples" in capsys.readouterr().out
    train("quickstart.yaml", data | {"output": tmp_path / "even", "task.balanced_sampling": True})
    assert "goes by val_balanced_accuracy" in capsys.readouterr().out


def test_balanced_sampling_shows_classes_equally_and_their_samples_in_turn():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, 7], [200, 40, 12, 4]))
    order = Order(256, 50, seed=1, shuffle=True, balance=labels)
    epochs = [list(chain(*(order.batch(step) for step in range(first, first + 6)))) for first in (1, 7)]
    for epoch in epochs:
        assert len(set(epoch)) == 256  # copies are augmented differently
        assert set(Counter(labels[index] for index, _ in epoch).values()) == {64}
        assert {count for index, count in Counter(index for index, _ in epoch).items() if labels[index] == 3} == {5, 6}
    assert set(epochs[0]) != set(epochs[1])
    assert len({labels[index] for index, _ in epochs[0][:20]}) > 2


def test_what_is_due_at_each_step(tmp_path):
    settings = "train.epochs=3 train.max_steps=13 train.log_every=4 checkpoint.every_steps=6 checkpoint.every_epochs=2"
    cadence = Cadence.of(config(tmp_path, settings), steps_per_epoch=5, validates=True)
    steps = {kind: [step for step in range(1, 14) if getattr(cadence.at(step), kind)] for kind in vars(cadence.at(1))}
    assert steps == {
        "logs": [1, 4, 5, 8, 10, 12, 13],
        "validates": [5, 10, 13],
        "is_regular": [5, 10],
        "saves": [6, 10, 12, 13],
    }


def test_messages_reach_the_log_and_a_programs_own_handler(tmp_path, capsys):
    handler, seen = logging.Handler(), []
    handler.emit = lambda record: seen.append(record.getMessage())
    logging.getLogger("vit2d").addHandler(handler)
    try:
        with pytest.raises(ZeroDivisionError):
            run(tmp_path, on_log=lambda record: 1 / (2 - record["step"]), notice="100% before the folder")
    finally:
        logging.getLogger("vit2d").removeHandler(handler)
    assert seen[0] == "100% before the folder"
    assert seen[-1].startswith("step 2/6")
    assert not capsys.readouterr().out
    assert re.search("INFO 100% before.*step 1/6.*ERROR ZeroDivisionError", (tmp_path / "train.log").read_text(), re.S)


def test_the_help_does_not_import_torch():
    program = "import sys, vit2d.engine.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyError), replacing(tmp_path / "file") as partial:
        partial.write_text("half")
        raise KeyError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    with pytest.raises(FileNotFoundError, match="nowhere/file"), replacing(tmp_path / "nowhere/file"):
        pass


class WithoutAViT(nn.Module):
    def __init__(self, grid):
        super().__init__()
        self.embed = ViTPatchEmbedding2D(12, 4, 3, 15, grid=grid)
        self.fuser = ViTTokenFuser2D(9, 15, grid=grid)
        self.block = ViTBlock2D(15, 3, grid=grid, drop_path_rate=0.3)
        self.norm, self.whole = LayerNorm2D(15, grid=grid), ViTHead2D(15, 0, grid=grid)
        self.head = nn.Sequential(nn.BatchNorm1d(15), nn.Dropout(0.3), nn.Linear(15, 5))

    def forward(self, images):
        return self.head(self.whole(self.norm(self.block(self.fuser(self.embed(images)))[:, 0])))


class Own(Task):
    labels = "any"

    def build(self, setup):
        return WithoutAViT(setup.grid)

    def loss(self, outputs, batch):
        return F.cross_entropy(outputs, batch.targets["label"], reduction="none")


def run_own(output, **more):
    given = overrides("classification", output) | {"task": Own(), "model": {"img_size": 12}, "train.drop_last": True}
    return train({"base": "quickstart.yaml", "model": {"name": None}}, given | more)


def own_in_one_and_two_goes(folder):
    run_own(folder / "whole")
    run_own(folder / "parts", **{"train.max_steps": 1})
    run_own(folder / "parts")


@pytest.mark.slow
def test_a_model_with_buffers_and_ordinary_dropout_resumes_exactly(ranks, tmp_path):
    ranks(4, own_in_one_and_two_goes, tmp_path)
    whole, parts = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    assert whole["head.0.num_batches_tracked"] == 4
    assert_equal(parts, whole, 0)
    # Its run gives the weights of a new one, buffers included, on another grid.
    run_own(tmp_path / "next", **{"model.weights": tmp_path / "whole", "train.max_steps": 1, "optimizer.lr": 0})
    state = load_file(tmp_path / "next/model.safetensors")
    assert state["head.0.num_batches_tracked"] == 5
    assert torch.equal(state["head.2.weight"], whole["head.2.weight"])


class Averaging(Task):
    def loss(self, outputs, batch):
        return F.cross_entropy(outputs, batch.targets["label"])


class WithAParameter(Averaging):
    def __init__(self):
        self.scale = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Averaging(), r"Averaging\.loss should give a tensor with one entry for each of the 8 samples"),
        (Averaging, "should be an instance"),
        (Task(), "has no method `loss`"),
        (type("A", (Averaging,), {"lower_is_better": True})(), "should list the scores"),
        (type("A", (Averaging,), {"state": lambda _: {"a": np.float32(1)}})(), r"A\.state should give plain numbers"),
        (WithAParameter(), r"WithAParameter\.scale would not be trained"),
    ],
)
def test_mistakes_in_a_task(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        train("quickstart.yaml", overrides("classification", tmp_path) | {"task": task})


def test_a_tasks_run_asks_for_its_config(tmp_path, capsys):
    run_own(tmp_path, **{"train.max_steps": 1})
    status, _, errors = cli(capsys, "predict", tmp_path, write_images(tmp_path / "x", {".": 1}))
    assert status == 1
    assert "trained with the Task Own: name its Python config" in errors
