"""A Task's hooks, second backbones and coupled losses, and the mistakes in them that must not pass in silence."""

import copy
from typing import Literal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from tests.support.reference import assert_equal
from tests.support.runs import cli, losses, metrics, train, write_idx
from vit2d.engine import Task
from vit2d.engine.config import Section, load_config
from vit2d.engine.training.setup import prepare
from vit2d.models import InputError, full_state_dict
from vit2d.models.parallel import fsdp_groups


class Plain(Task):
    def build(self, setup):
        self.grid = setup.grid
        return setup.backbone()

    def loss(self, logits, batch):
        return F.cross_entropy(logits, batch.targets["label"], reduction="none")


class Hooked(Plain):
    def build(self, setup):
        self.calls = [setup.steps]
        return setup.backbone()

    def after_load(self, model):
        self.calls.append("load")
        self.loaded = full_state_dict(model)

    def after_step(self, model, step):
        assert not torch.is_grad_enabled()
        self.calls.append(step)
        model.head.bias.fill_(step)


def test_the_hooks_run_on_a_first_start_and_on_a_resume(tmp_path):
    train(tmp_path / "base")
    first, second = Hooked(), Hooked()
    settings = f"model.weights={tmp_path}/base"
    train(tmp_path / "run", f"{settings} train.max_steps=3", task=first)
    stopped = load_file(tmp_path / "run/model.safetensors")
    train(tmp_path / "run", settings, task=second)
    assert first.calls == [10, "load", 1, 2, 3]
    assert second.calls == [10, "load", *range(4, 11)]
    assert_equal(first.loaded, load_file(tmp_path / "base/model.safetensors"), 0)
    assert_equal(second.loaded, stopped, 0)
    assert stopped["head.bias"].tolist() == [3] * 10


class StartsAtSeven(Plain):
    def after_load(self, model):
        model.head.bias.fill_(7)


def test_the_average_starts_from_what_after_load_leaves(tmp_path):
    run = train(tmp_path, "train.ema_decay=0.9 train.max_steps=1", task=StartsAtSeven())
    assert (run.optimization.average.by_name["head.bias"] - 7).abs().max() < 0.1


class Taught(Plain):
    def __init__(self, teacher):
        self.teacher_weights = teacher

    def build(self, setup):
        self.teacher = setup.backbone(weights=self.teacher_weights).eval()
        self.twin = setup.backbone().requires_grad_(False)
        return nn.ModuleDict({"student": setup.backbone(), "twin": self.twin})

    def forward(self, model, batch):
        with torch.no_grad():
            taught = self.teacher(batch.inputs)
            assert taught.dtype == model["twin"](batch.inputs).dtype == torch.bfloat16
        return model["student"](batch.inputs) - taught


def second_backbones(folder):
    task = Taught(str(folder / "teacher"))
    settings = f"model.weights={folder}/base train.precision=bf16 train.max_steps=2"
    train(folder / "run", settings, task=task)
    return [(full_state_dict(vit), len(fsdp_groups(vit))) for vit in (task.teacher, task.twin)]


@pytest.mark.slow
def test_a_second_backbone_gets_weights_precision_and_sharding(ranks, tmp_path):
    train(tmp_path / "teacher", "model.embed_dim=18 model.depth=1")
    train(tmp_path / "base")
    (teacher, teachers_groups), (twin, twins_groups) = ranks(4, second_backbones, tmp_path)[0]
    assert_equal(teacher, load_file(tmp_path / "teacher/model.safetensors"), 0)
    assert_equal(twin, load_file(tmp_path / "base/model.safetensors"), 0)
    assert min(teachers_groups, twins_groups) > 1


class Centred(Plain):
    """Couples samples through the batch's mean, in the loss and in the scores."""

    def loss(self, logits, batch):
        return super().loss(3 * (logits - self.grid.mean(logits)), batch)

    def measure(self, logits, batch):
        return {"batch": self.grid.sum(torch.ones_like(logits[:, 0])).expand(len(logits))}


def train_centred(output, settings=""):
    train(output, f"model.drop_path_rate=0.3 {settings}", task=Centred())


@pytest.mark.parametrize("settings", ["train.accumulation=3", "train.accumulation=2 parallel.token_split=2"])
def test_a_loss_on_the_batchs_mean_is_the_same_on_any_grid_and_under_accumulation(ranks, tmp_path, settings):
    train_centred(tmp_path / "whole")
    ranks(4, train_centred, tmp_path / "parts", f"parallel.grid=2x2 {settings}")
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)
    whole, parts = (metrics(tmp_path / name)[-1] for name in ("whole", "parts"))
    assert parts["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-4)
    assert parts["val_batch"] == pytest.approx((8 * 8 + 8 * 8 + 5 * 5) / 21)


class RunsTwice(Plain):
    def forward(self, model, batch):
        return model(batch.inputs) + model(batch.inputs.flip(3))


def train_running_twice(output, settings=""):
    train(output, f"train.max_steps=4 {settings}", task=RunsTwice())


def test_a_model_may_run_twice_in_each_micro_batch(ranks, tmp_path):
    """FSDP2 then reduce-scatters twice in the last backward pass, and adds the second result to the first."""
    train_running_twice(tmp_path / "whole")
    ranks(4, train_running_twice, tmp_path / "parts", "parallel.grid=4x1 train.accumulation=2")
    whole, parts = ([record["grad_norm"] for record in metrics(tmp_path / name)] for name in ("whole", "parts"))
    assert parts == pytest.approx(whole, rel=1e-4)


class OwnHead(Plain):
    outputs = 10

    def build(self, setup):
        return setup.backbone(num_classes=self.outputs)

    def state(self):
        return {"is": "no plain classifier"}


def test_trained_weights_are_not_scored_with_a_new_head(tmp_path, capsys):
    train(tmp_path / "run", "train.max_steps=1", task=OwnHead())
    (tmp_path / "own.py").write_text(f"from {__name__} import OwnHead\ntask = OwnHead()\ntask.outputs = 12")
    status, _, errors = cli(capsys, "eval", tmp_path / "run", "--config", tmp_path / "own.py")
    assert status == 1
    assert "has no head for the 12 outputs" in errors


def test_a_key_may_list_numbers():
    class Keys(Section):
        turns: Literal[2, 4] = 4

    assert Keys(turns="2").turns == 2


class Captioned(Plain):
    labels = ("class", "text")

    def targets(self, label):
        return {"label": label["label"]}


def test_a_resume_notices_other_captions(tmp_path):
    def data(word):
        rows = [(np.zeros((8, 8, 3), np.uint8), index % 2, f"{word} {index}") for index in range(12)]
        return {"source": "custom", "train": rows, "classes": ["a", "b"]}

    train(tmp_path, "train.max_steps=1", task=Captioned(), data=data("cat"))
    with pytest.raises(InputError, match="as many samples as before, but other ones"):
        train(tmp_path, task=Captioned(), data=data("dog"))


def test_a_source_that_has_no_split_paths_refuses_them(tmp_path):
    write_idx(tmp_path / "idx", compress=False)
    data = {"source": "mnist", "root": tmp_path / "idx", "val": "other"}
    with pytest.raises(InputError, match=r"data\.val would have no effect"):
        prepare(load_config("quickstart.yaml", given={"data": data}))


class Copies(Plain):
    def build(self, setup):
        student = setup.backbone()
        return nn.ModuleList([student, copy.deepcopy(student)])


class LeavesOneOut(Plain):
    def build(self, setup):
        self.teacher = setup.backbone()
        return setup.backbone()


class GathersInForward(Plain):
    def forward(self, model, batch):
        return model(batch.inputs) - self.grid.mean(model(batch.inputs))


class KeepsResults(Centred):
    def forward(self, model, batch):
        self.logits = model(batch.inputs)
        return self.logits


class GivesSimilarities(Centred):
    def forward(self, model, batch):
        logits = model(batch.inputs)
        return logits, logits @ logits.T

    def loss(self, outputs, batch):
        return super().loss(outputs[0], batch)


class AveragesATerm(Plain):
    def loss(self, logits, batch):
        return {"each": super().loss(logits, batch), "mean": logits.mean()}


class NamesATermScale(Plain):
    def loss(self, logits, batch):
        return {"scale": super().loss(logits, batch)}


class LeavesText(Plain):
    def transform(self, setup, training):
        usual = super().transform(setup, training)
        return lambda sample: usual(sample) | {"caption": "a digit"}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Copies, "a deep copy of the backbone within `build` would be random"),
        (LeavesOneOut, "makes a second backbone and leaves it out of the model"),
        (GathersInForward, "Move that to `loss`"),
        (KeepsResults, "KeepsResults.logits holds the results of one micro-batch"),
        (GivesSimilarities, r"one has the shape \[4, 4\] for 4 samples"),
        (AveragesATerm, "one entry for each of the 4 samples"),
        (NamesATermScale, "cannot name a term 'scale'"),
        (LeavesText, "gives 'caption' as a str"),
    ],
)
def test_a_mistake_in_a_task_is_refused(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "train.accumulation=2", task=task())
