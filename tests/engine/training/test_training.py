"""The trainer: the same run on every grid, and equal to a plain timm loop."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.models import VisionTransformer
from timm.optim import create_optimizer_v2

from tests.support.reference import (
    assert_equal,
)
from tests.support.runs import (
    assert_same_progress,
    last_checkpoint,
    losses,
    metrics,
    prepared,
    run_to_end,
    train,
    train_each,
    train_in_two_goes,
)
from vit2d.engine.data.loader import Loader
from vit2d.engine.data.order import Order
from vit2d.models import InputError, full_state_dict

DEIT = (
    "augment.crop=resized augment.hflip=0.5 augment.auto_augment=rand-m9-mstd0.5-inc1 augment.random_erasing=0.25 "
    "augment.mixup=0.8 augment.cutmix=1.0 augment.repeats=3 train.ema_decay=0.99"
)
RECIPES = {
    "drop_path": "model.drop_path_rate=0.4 train.batch_size=7 train.clip_grad_norm=0.5 train.max_steps=6",
    "odd_mixup": "augment.mixup=0.8 train.batch_size=6 train.max_steps=6",
    "deit": f"{DEIT} train.max_steps=6",
    "deit3": "augment.crop=padded augment.auto_augment=3a augment.color_jitter=0.3 augment.cutmix=1 train.loss=bce "
    "train.bce_threshold=0 model.init_values=0.1 optimizer.name=lamb optimizer.lr=0.01 optimizer.eps=1e-4 "
    "optimizer.layer_decay=0.7 train.freeze=patch_embed train.max_steps=4",
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_process")
    train_each(folder, RECIPES, pictures=True)
    return folder


@pytest.mark.parametrize(
    ("processes", "settings"),
    [
        pytest.param(4, "parallel.grid=2x2", marks=pytest.mark.slow),
        pytest.param(3, "parallel.grid=1x3 data.workers=2 train.recompute=true", marks=pytest.mark.slow),
        pytest.param(4, "parallel.grid=1x2 train.accumulation=3", marks=pytest.mark.slow),
        pytest.param(
            4,
            "parallel.grid=2x2 train.accumulation=2 parallel.memory=saving parallel.offload=true",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            4,
            "parallel.transport=native parallel.grid=2x2 parallel.overlap=2 train.accumulation=2",
            marks=pytest.mark.slow,
        ),
        pytest.param(4, "parallel.transport=native parallel.grid=1x2 train.accumulation=3", marks=pytest.mark.slow),
        pytest.param(
            4,
            "parallel.transport=native parallel.grid=2x1 parallel.memory=saving parallel.offload=true",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_same_run_on_every_grid(ranks, one_process, tmp_path, processes, settings):
    ranks(processes, train_each, tmp_path, {name: f"{recipe} {settings}" for name, recipe in RECIPES.items()})
    for name in RECIPES:
        for found, expected in zip(metrics(tmp_path / name), metrics(one_process / name), strict=True):
            for key in {"loss", "grad_norm", "lr", "val_loss", "val_ema_loss", "val_samples"} & expected.keys():
                assert found[key] == pytest.approx(expected[key], rel=2e-4), (name, key)
        assert_equal(*(load_file(folder / name / "model.safetensors") for folder in (tmp_path, one_process)), 1e-4)


@pytest.mark.parametrize(
    ("name", "more"),
    [("sgd", ""), ("adamw", "optimizer.layer_decay=0.6"), ("lamb", "train.loss=bce schedule.name=linear")],
)
def test_a_run_equals_a_plain_timm_loop(tmp_path, name, more):
    settings = f"optimizer.name={name} optimizer.lr=0.01 optimizer.eps=1e-4 optimizer.weight_decay=0.3 {more}"
    experiment = prepared(tmp_path, f"{settings} schedule.warmup_steps=3 train.ema_decay=0.4")
    reference = VisionTransformer(**experiment.task_model.model.architecture.timm_arguments())
    reference.load_state_dict(full_state_dict(experiment.task_model.model))
    run_to_end(experiment)

    options = {"sgd": {}, "adamw": {"eps": 1e-4, "layer_decay": 0.6}, "lamb": {"eps": 1e-4, "max_grad_norm": None}}[
        name
    ]
    optimizer = create_optimizer_v2(reference, {"sgd": "momentum"}.get(name, name), 0.01, 0.3, **options)
    average, expected = {key: value.clone() for key, value in reference.state_dict().items()}, []
    for tick, batch in enumerate(experiment.batches.between(1, 10)):
        decayed = (10 - tick) / 7 if name == "lamb" else (1 + math.cos(math.pi * (tick - 3) / 7)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * ((tick + 1) / 4 if tick < 3 else decayed) * group.get("lr_scale", 1)
        logits = reference(batch.inputs)
        loss = F.cross_entropy(logits, batch.targets["label"], label_smoothing=0.1)
        if name == "lamb":
            loss = F.binary_cross_entropy_with_logits(logits, 0.9 * F.one_hot(batch.targets["label"], 10) + 0.01)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
        for key, value in reference.state_dict().items():
            average[key].lerp_(value, 1 - min(0.4, (tick + 1) / (tick + 10)))
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-4)
    assert_equal(load_file(tmp_path / "model.safetensors"), reference.state_dict(), 1e-4)
    assert_equal(load_file(tmp_path / "model_ema.safetensors"), average, 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("more", ["", "parallel.transport=native parallel.grid=1x2 train.accumulation=2"])
@pytest.mark.slow
def test_half_precision_follows_fp32(ranks, one_process, tmp_path, precision, more):
    settings = f"{RECIPES['drop_path']} train.precision={precision} train.initial_scale=256 {more}"
    ranks(4, train_in_two_goes, tmp_path, settings)
    assert losses(tmp_path) == pytest.approx(losses(one_process / "drop_path"), abs=0.03)
    assert losses(tmp_path) != losses(one_process / "drop_path")
    assert_same_progress(tmp_path, one_process / "drop_path", RECIPES["drop_path"], share=0.05)


@pytest.mark.slow
def test_a_slow_average_warms_up_and_is_scored(tmp_path):
    settings = (
        "data.max_train_samples=320 data.max_val_samples=100 train.batch_size=32 train.epochs=20 train.log_every=50"
    )
    train(
        tmp_path, f"{settings} train.eval_every_epochs=20 train.ema_decay=0.9999 optimizer.name=adamw optimizer.lr=5e-3"
    )
    last = metrics(tmp_path)[-1]
    assert last["step"] == 200
    assert last["val_top1"] > 60
    assert last["val_ema_top1"] > last["val_top1"] - 10


def test_frozen_layers_keep_their_weights(tmp_path):
    experiment = prepared(tmp_path, "train.freeze=[patch_embed,blocks.0,pos_embed]")
    before = full_state_dict(experiment.task_model.model)
    run_to_end(experiment)
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(tensor, before[name]) == name.startswith(("patch_embed", "blocks.0", "pos_embed")), name
    with pytest.raises(InputError, match=r"'blocks\.9' names no parameter"):
        train(tmp_path / "other", "train.freeze=blocks.9")


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    on_device = Loader._on_device

    def poisoned(self, step, *rest):
        batch = on_device(self, step, *rest)
        batch.inputs.mul_(math.nan if step == 7 else 1)
        return batch

    monkeypatch.setattr(Loader, "_on_device", poisoned)
    with pytest.raises(InputError, match="loss is not finite at step 7"):
        train(tmp_path, "checkpoint.every_steps=2 train.log_every=100")
    tensors, manifest = last_checkpoint(tmp_path)
    assert manifest.progress.step == 6
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_the_run_folder(one_process):
    board = EventAccumulator(str(one_process / "deit" / "tensorboard")).Reload()
    wanted = "train/loss train/lr train/grad_norm val/top1 val/top5 val/ema_top1 speed/images_per_second speed/tflops"
    assert {*wanted.split(), "speed/peak_memory_mb", "overview/loss", "overview/val_top1"} <= set(
        board.Tags()["scalars"]
    )
    assert set(board.Tags()["images"]) == {"val/predictions", "val/confusion_matrix", "overview/val_predictions"}
    assert b"mixup: 0.8" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses(one_process / "deit"))
    assert [record["step"] for record in metrics(one_process / "deit")] == list(range(1, 7))


def test_an_epoch_shows_each_sample_once_or_a_third_of_them_three_times():
    generator = np.random.default_rng(0)
    for size, batch_size, seed in generator.integers(1, 60, size=(30, 3)).tolist():
        order = Order(size, batch_size, seed, shuffle=True)
        for epoch in range(2):
            steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
            assert sorted(index for step in steps for index, _ in order.batch(step)) == list(range(size))
    repeated = [sample for step in (1, 2, 3) for sample in Order(36, 12, shuffle=True, repeats=3).batch(step)]
    assert len(set(repeated)) == 36
    assert len({index for index, _ in repeated}) == 12
    assert Order(50, 50, shuffle=True).batch(1) != Order(50, 50, shuffle=True).batch(2)


def test_mixing_blends_neighbours_by_the_weight_that_the_labels_get(tmp_path):
    plain, mixed = (prepared(tmp_path, f"train.batch_size=7 {more}").batches for more in ("", "augment.mixup=2"))
    before, after = next(plain.between(1, 1)), next(mixed.between(1, 1))
    partners, weight = [1, 0, 3, 2, 5, 4, 6], after.targets["own_weight"].float().view(-1, 1, 1, 1)
    assert 0 < weight[0] < 1
    assert after.targets["partner_label"].tolist() == before.targets["label"][partners].tolist()
    assert_equal(after.inputs, weight * before.inputs + (1 - weight) * before.inputs[partners], 1e-5)


def count_decodes(output):
    experiment, decoded = prepared(output), []
    read = experiment.batches.read
    experiment.batches.read = lambda index: decoded.append(index) or read(index)
    assert [len(batch.inputs) for batch in experiment.batches.between(1, 2)] == [4, 4]
    return len(decoded)


def test_an_image_is_decoded_by_one_rank(ranks, tmp_path):
    assert ranks(4, count_decodes, tmp_path) == [4, 4, 4, 4]


def test_the_summary_has_the_batch_and_memory_of_data_that_is_smaller_than_a_batch(tmp_path):
    logs = []
    for size in (33, 4000):
        train(tmp_path / str(size), f"train.batch_size={size} train.max_steps=1")
        logs.append((tmp_path / str(size) / "train.log").read_text())
    assert "of batch 33, which is all the data" in logs[1]
    assert len({re.search(r"memory +about .*", log)[0] for log in logs}) == 1
