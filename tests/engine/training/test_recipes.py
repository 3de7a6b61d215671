"""The values that follow from the job."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

from tests.support.runs import losses, without_pictures, write_images
from tests.support.tasks import write_masks
from vit2d.engine import Task, train
from vit2d.engine.config import load_config
from vit2d.engine.training import recipes
from vit2d.engine.training.setup import prepare
from vit2d.models import InputError, create_model, full_state_dict
from vit2d.models.checkpoint import Description
from vit2d.models.preprocessing import Preprocessing
from vit2d.models.weights import save_weights

TINY = {"name": "vit_micro_2d_patch4_8", "depth": 2, "embed_dim": 12, "num_heads": 3}


@pytest.fixture
def job(tmp_path):
    """Only weights, data and a length."""
    model = create_model(**TINY, num_classes=5)
    description = Description(model.architecture, Preprocessing(), None)
    save_weights(tmp_path / "base.safetensors", full_state_dict(model), description)
    root = write_images(tmp_path / "pets", {"cat": 20, "dog": 20})
    data = {"data.source": "folder", "data.root": root, "data.workers": 0}
    return data | {"model.weights": tmp_path / "base.safetensors", "train.epochs": 2, "output": tmp_path / "run"}


def recipe_of(settings):
    return prepare(load_config(None, given=settings)).manifest.recipe


@pytest.mark.parametrize(
    ("changes", "name", "present", "absent"),
    [
        ({}, "fine-tuning", {"optimizer.layer_decay", "optimizer.head_lr", "augment.crop"}, {"augment.hflip"}),
        ({"model.lora": {"rank": 2}}, "LoRA", {"optimizer.lr"}, {"optimizer.layer_decay"}),
        ({"train.freeze_backbone": True}, "frozen body", {"optimizer.lr"}, {"optimizer.head_lr"}),
        ({"model.weights": None, "model": TINY}, "from scratch", {"optimizer.lr"}, {"model.head_init_scale"}),
        ({"task": "mae"}, "fine-tuning", {"augment.hflip", "optimizer.betas"}, {"train.label_smoothing"}),
        ({"optimizer.name": "sgd"}, "fine-tuning", {"optimizer.layer_decay"}, {"optimizer.lr", "optimizer.head_lr"}),
        ({"optimizer.lr": 0.1}, "fine-tuning", {"schedule.warmup_steps"}, {"optimizer.lr", "optimizer.head_lr"}),
        ({"schedule.warmup_epochs": 1}, "fine-tuning", set(), {"schedule.warmup_steps"}),
        ({"optimizer.layer_decay": None}, "fine-tuning", set(), {"optimizer.layer_decay"}),
        ({"recipe": "none"}, "none", set(), {"optimizer.lr", "train.batch_size"}),
    ],
)
def test_the_recipe_follows_the_job_and_leaves_set_keys_alone(job, changes, name, present, absent):
    recipe = recipe_of(job | changes)
    assert recipe.name == name
    assert present <= recipe.values.keys()
    assert not absent & recipe.values.keys()


def test_the_batch_follows_the_length_and_the_rate_its_square_root(job):
    short, long = (recipe_of(job | {"train.epochs": epochs}).values for epochs in (2, 500))
    assert (short["train.batch_size"], long["train.batch_size"]) == (16, 32)
    assert long["optimizer.lr"] / short["optimizer.lr"] == pytest.approx(2**0.5, rel=0.05)
    assert long["schedule.warmup_steps"] == 50


@pytest.mark.parametrize(("changes", "clip"), [({}, None), ({"model.lora": {"rank": 2}}, 1.0)])
def test_a_new_decoder_has_a_higher_rate_and_is_not_clipped_with_the_body(job, tmp_path, changes, clip):
    write_masks(tmp_path / "scenes", count=16, size=(8, 8))
    job |= {"task": "segmentation", "data.source": "masks", "data.root": tmp_path / "scenes"}
    config = prepare(load_config(None, given=job | changes)).config
    assert (config.optimizer.head_lr, config.train.clip_grad_norm) == (8e-3, clip)


def test_the_fine_tuning_rate_follows_the_size_of_the_weights(job):
    model = create_model(**TINY, num_classes=5)
    rates = []
    for size in (0.014, 0.056, 0):
        state = full_state_dict(model) | {"blocks.1.attn.proj.weight": size * torch.randn(12, 12).sign()}
        save_weights(job["model.weights"], state, Description(model.architecture, Preprocessing(), None))
        rates.append(recipe_of(job).values["optimizer.lr"])
    assert rates == [2.1e-5, 8.4e-5, 7.5e-6]


@without_pictures()
def test_the_first_update_moves_each_layer_by_its_own_rate_from_a_head_near_zero(job, capsys):
    """Adam's first update is the rate, whatever the gradient's size."""
    job |= {"train.epochs": None, "train.max_steps": 1, "optimizer.weight_decay": 0, "optimizer.eps": 1e-30}
    recipe = recipe_of(job).values
    before, after = load_file(job["model.weights"]), load_file(train({}, job).folder / "model.safetensors")

    def moved(name):
        return float((after[name] - before[name]).abs().max())

    assert float(after["head.weight"].abs().max()) == pytest.approx(recipe["optimizer.head_lr"], rel=0.1)
    assert moved("norm.weight") <= recipe["optimizer.lr"] * 1.01
    ratio = moved("blocks.0.mlp.fc1.weight") / moved("blocks.1.mlp.fc1.weight")
    assert ratio == pytest.approx(recipe["optimizer.layer_decay"], rel=1e-2)
    assert f"optimizer.head_lr={recipe['optimizer.head_lr']}" in capsys.readouterr().out


@without_pictures()
def test_a_stopped_run_keeps_the_recipe_that_it_began_with(job, tmp_path, monkeypatch):
    job |= {"train.log_every": 1}
    train({}, job | {"output": tmp_path / "whole"})
    train({}, job | {"train.max_steps": 2})
    monkeypatch.setattr(recipes, "_FINE_TUNING", dataclasses.replace(recipes._FINE_TUNING, lr=0.5, layer_decay=None))
    monkeypatch.setattr(recipes, "_SMALLEST_BATCH", 4)
    with pytest.raises(InputError, match=r"optimizer\.lr was .* and is 0\.3"):
        train({}, job | {"optimizer.lr": 0.3})
    train({}, job)
    assert losses(job["output"]) == losses(tmp_path / "whole")


def test_a_task_of_ones_own_gets_no_augmentation_or_smoothing(job):
    class Mine(Task):
        def __init__(self):
            self.default_recipe = "a name that the engine reads from the class"
            self.unused_keys = {"train.epochs": "so is this"}

        def loss(self, outputs, batch):
            return torch.nn.functional.cross_entropy(outputs, batch.targets["label"], reduction="none")

    sections = {key.partition(".")[0] for key in recipe_of(job | {"task": Mine()}).values}
    assert sections == {"train", "optimizer", "schedule"}


@pytest.mark.parametrize("key", ["data.fit=resize", "data.ignore_value=0", "optimizer.nesterov=true"])
def test_a_key_that_would_do_nothing_is_refused(job, key):
    with pytest.raises(InputError, match=f"{key.partition('=')[0]} would have no effect"):
        prepare(load_config(None, [key], job))


@pytest.mark.parametrize("name", [None, "finetune.yaml"])
def test_a_folder_beside_a_source_that_would_not_read_it_is_refused(job, name):
    del job["data.source"]
    with pytest.raises(InputError, match=r"data\.root is set, and data\.source is (digits|fashion_mnist)"):
        prepare(load_config(name, given=job))


@pytest.mark.parametrize(("names", "is_new"), [(["Cat", "dog"], False), (["ant", "bee"], True)])
def test_a_head_for_as_many_other_classes_counts_as_new(job, names, is_new):
    model = create_model(**TINY, num_classes=2)
    save_weights(job["model.weights"], full_state_dict(model), Description(model.architecture, Preprocessing(), names))
    assert ("optimizer.head_lr" in recipe_of(job).values) == is_new
