"""The grid and the token split that a run takes, and running at another size."""

import json
import os
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from tests.support.runs import (
    cli,
    command,
    losses,
    metrics,
    prepared,
    train,
    train_each,
    without_pictures,
    write_images,
)
from tests.support.tasks import TASKS, overrides, write_masks
from vit2d import engine
from vit2d.engine.config import load_config
from vit2d.models import InputError
from vit2d.models.parallel import squarest


def test_the_default_grid_keeps_its_columns_within_a_node_and_the_heads():
    assert [squarest(count) for count in (4, 6, 8, 64)] == [(2, 2), (3, 2), (4, 2), (8, 8)]
    assert squarest(64, heads=3) == (32, 2)
    assert squarest(256, per_node=8) == (32, 8)
    assert squarest(36, per_node=4) == (9, 4)
    assert squarest(4, token_split=4) == (4, 1)
    assert load_config("vit_large").parallel.grid == load_config("vit_base").parallel.grid == "auto"
    with patch.dict(os.environ, DATA="somewhere"):
        assert load_config("vit_base_2d.py").parallel.grid is None


def grids_of(folder, cases):
    found = []
    for settings, per_node in cases:
        with patch.dict(os.environ, LOCAL_WORLD_SIZE=str(per_node)):
            try:
                found.append(str(prepared(folder, settings).task_model.grid))
            except InputError as error:
                found.append(str(error))
    return found


def test_auto_splits_only_where_rows_would_be_idle(ranks, tmp_path):
    cases = {
        ("", 4): "2x2",
        ("", 1): "4x1",
        ("model.num_heads=1", 4): "4x1",
        ("train.batch_size=1", 4): "2x2, tokens split 2",
        ("train.batch_size=1 parallel.token_split=1", 4): "2x2",
        ("train.batch_size=2 parallel.grid=4x1", 4): "4x1, tokens split 2",
        ("train.batch_size=3 parallel.grid=4x1", 4): "4x1, tokens split 4",
        ("train.accumulation=8 parallel.grid=2x1", 4): "2 replicas of 2x1, tokens split 2",
        ("parallel.token_split=4", 4): "4x1, tokens split 4",
        ("parallel.token_split=3 parallel.grid=4x1", 4): (
            "token_split must divide the rows, and 3 does not divide those of 4x1. Choose from: 1, 2, 4, "
            "or take a grid with more rows."
        ),
    }
    assert ranks(4, grids_of, tmp_path, list(cases))[0] == list(cases.values())


def test_the_summary_tells_of_the_split_and_of_a_faster_layout(ranks, tmp_path):
    split = "train.batch_size=1 train.max_steps=1 data.max_val_samples=2"
    slow = "parallel.grid=1x4 train.max_steps=1 train.batch_size=32 parallel.bandwidth_gbit=0.001"
    ranks(4, train_each, tmp_path, {"split": split, "slow": slow})
    assert "since rows would otherwise be idle" in (tmp_path / "split/train.log").read_text()
    assert "as fast: --set parallel.grid=" in (tmp_path / "slow/train.log").read_text()


def test_grid_auto_adds_passes_if_nothing_fits(tmp_path):
    settings = "model.img_size=64 train.batch_size=16 train.max_steps=2 data.max_val_samples=2"
    train(tmp_path / "plain", settings)
    train(tmp_path / "tight", f"{settings} parallel.grid=auto parallel.device_memory_gb=0.003")
    assert "no grid fits as configured, so this runs with" in (tmp_path / "tight/train.log").read_text()
    assert losses(tmp_path / "tight") == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)
    assert load_config(tmp_path / "tight/config.yaml").train.accumulation == 1


@without_pictures()
def run_each(folder, more):
    for task in TASKS:
        engine.train("quickstart.yaml", overrides(task, folder / task) | more)


@pytest.mark.slow
def test_each_task_resumes_with_another_split(ranks, tmp_path):
    run_each(tmp_path / "whole", {})
    ranks(4, run_each, tmp_path / "parts", {"train.max_steps": 2, "parallel.token_split": 2})
    ranks(
        3, run_each, tmp_path / "parts", {"train.max_steps": 4, "parallel.token_split": 3, "parallel.memory": "saving"}
    )
    ranks(4, run_each, tmp_path / "parts", {"parallel.token_split": 4, "parallel.transport": "native"})
    for task in TASKS:
        whole, parts = (tmp_path / name / task for name in ("whole", "parts"))
        assert losses(parts) == pytest.approx(losses(whole), rel=1e-5), task
        scores = [{key: value for key, value in metrics(run)[-1].items() if "val_" in key} for run in (whole, parts)]
        assert scores[1] == pytest.approx(scores[0], rel=1e-4), task


def test_masks_are_predicted_alike_with_a_split_and_at_another_size(ranks, tmp_path):
    write_masks(tmp_path / "data", count=3, size=(20, 28))
    train(tmp_path / "run", f"task=segmentation data.source=masks data.root={tmp_path}/data")
    options = [tmp_path / "run", tmp_path / "data/val/images", "--set", "model.img_size=20", "--output"]
    command("predict", *options, tmp_path / "alone")
    ranks(4, command, "predict", *options, tmp_path / "split", "--set", "train.batch_size=1")
    for name in ("0.png", "1.png", "2.png"):
        assert np.array_equal(*(np.asarray(Image.open(tmp_path / folder / name)) for folder in ("alone", "split")))


def test_the_commands_run_at_another_resolution(tmp_path, capsys):
    root = write_images(tmp_path / "data", dict.fromkeys("ab", 3), size=(30, 30))
    for name in ("classification", "mae"):
        train(tmp_path / name, f"task={name} data.source=folder data.root={root}")
        assert cli(capsys, "eval", tmp_path / name, "--set", "model.img_size=20")[0] == 0
    assert cli(capsys, "export", tmp_path / "classification", tmp_path / "timm")[0] == 0
    reference = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True, dynamic_img_size=True).eval()
    settings = timm.data.resolve_model_data_config(reference) | {"input_size": (3, 20, 20)}
    images = timm.data.create_transform(**settings)(Image.open(root / "a/0.png"))[None]
    options = [tmp_path / "classification", root / "a/0.png", "--set", "model.img_size=20"]
    answer = json.loads(cli(capsys, "predict", *options, "--format", "jsonl")[1])
    assert answer["probability"] == pytest.approx(reference(images).softmax(1).max().item(), abs=1e-6)
    assert cli(capsys, "embed", *options, "--patches", "--output", tmp_path / "x.npz")[0] == 0
    with np.load(tmp_path / "x.npz") as written, torch.no_grad():
        np.testing.assert_allclose(written["features"], reference.forward_features(images)[:, 1:], atol=1e-5)
