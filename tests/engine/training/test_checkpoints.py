"""Stopping, resuming, and everything that can go wrong in between."""

import errno
import json
import os
import pickle
import re
import shutil
import signal
import threading
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch.distributed as dist
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.distributed.checkpoint import filesystem

from tests.support.processes import on_ranks
from tests.support.reference import assert_equal
from tests.support.runs import config, last_checkpoint, losses, metrics, train, train_each
from vit2d.engine.training import checkpoints
from vit2d.engine.training import trainer as loop
from vit2d.engine.training.optimization import Optimization
from vit2d.engine.training.run_folder import RunFolder
from vit2d.models import InputError, full_state_dict, load_model
from vit2d.models.checkpoint import Progress, best_checkpoint

RECIPE = (
    "optimizer.name=adamw optimizer.lr=0.003 optimizer.eps=1e-4 train.ema_decay=0.9 model.drop_path_rate=0.3 "
    "augment.crop=resized augment.mixup=0.5"
)


def names(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


def assert_same_run(one, other, paused_at=None):
    """`paused_at` is where max_steps gave `other` an extra validation, before all others. That may be its best."""
    (tensors, manifest), (other_tensors, other_manifest) = last_checkpoint(one), last_checkpoint(other)
    assert_equal(tensors, other_tensors, 0)
    expected = manifest.progress
    if paused_at is not None:
        score = metrics(other)[paused_at - 1]["val_top1"]
        if score >= expected.best_score:
            expected = replace(expected, best_score=score, best_step=paused_at)
    assert other_manifest.progress == expected
    assert manifest.loss_scale == other_manifest.loss_scale
    curves = [[(r["step"], r["loss"], r["lr"]) for r in metrics(output)] for output in (one, other)]
    assert curves[0] == curves[1]


@pytest.mark.parametrize("transport", ["parallel.transport=direct", "parallel.transport=native parallel.overlap=2"])
@pytest.mark.slow
def test_resuming_on_the_same_grid_is_exact(ranks, tmp_path, transport):
    def runs():
        variants = {
            "adamw": "model.drop_rate=0.2 model.attn_drop_rate=0.2 data.max_train_samples=17",
            "lamb": "optimizer.name=lamb train.epochs=1",
            "sgd": "optimizer.name=sgd parallel.offload=true parallel.grid=1x4 train.epochs=1",
        }
        for name, variant in variants.items():
            more = f"{variant} {transport}"
            yield {f"{name}-whole": f"{RECIPE} {more}", f"{name}-parts": f"{RECIPE} {more} train.max_steps=2"}
            yield {f"{name}-parts": f"{RECIPE} {more}"}

    ranks(4, train_in_turn, tmp_path, list(runs()))
    for name in ("adamw", "lamb", "sgd"):
        assert_same_run(tmp_path / f"{name}-whole", tmp_path / f"{name}-parts", paused_at=2)
    kinds = {key.split(".")[0] for key in last_checkpoint(tmp_path / "adamw-parts")[0]}
    assert kinds == {"model", "ema", "optimizer"}


def train_in_turn(folder, stages):
    for stage in stages:
        train_each(folder, stage)


@pytest.mark.slow
@pytest.mark.core
def test_resuming_mid_epoch_on_other_grids(ranks, tmp_path):
    train(tmp_path / "whole", RECIPE)
    ranks(4, train_each, tmp_path, {"parts": f"{RECIPE} train.max_steps=2"})
    train(tmp_path / "parts", f"{RECIPE} train.max_steps=4")
    ranks(3, train_each, tmp_path, {"parts": f"{RECIPE} train.max_steps=7 parallel.grid=3x1 parallel.transport=native"})
    ranks(4, train_each, tmp_path, {"parts": f"{RECIPE} parallel.grid=1x4"})
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)
    assert_equal(last_checkpoint(tmp_path / "parts")[0], last_checkpoint(tmp_path / "whole")[0], 1e-4)


def test_curves_do_not_double_back(tmp_path, monkeypatch):
    settings, update = "train.epochs=4 checkpoint.every_steps=10 train.eval_every_epochs=2", Optimization.update

    def crash(self, step, wants_norm):
        if step == 16:
            raise InputError("a crash")
        return update(self, step, wants_norm)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="a crash"):
        patch.setattr(Optimization, "update", crash)
        train(tmp_path, settings)
    assert (len(metrics(tmp_path)), names(tmp_path)) == (15, ["step-00000010"])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 16, "lo')
    train(tmp_path, settings)
    assert [record["step"] for record in metrics(tmp_path)] == list(range(1, 21))
    events = [
        event for path in (tmp_path / "tensorboard").iterdir() for event in LegacyEventFileLoader(str(path)).Load()
    ]
    assert sorted(e.step for e in events for value in e.summary.value if value.tag == "train/loss") == list(
        range(1, 21)
    )


def cut_short(folder):
    os.truncate(folder / "__0_0.distcp", 100)


def overwrite(folder):
    (folder / "__0_0.distcp").write_bytes(bytes((folder / "__0_0.distcp").stat().st_size))


def lose_manifest(folder):
    (folder / "checkpoint.json").write_text("{")


@pytest.mark.parametrize("damage", [cut_short, overwrite, lose_manifest])
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_last_whole_one(tmp_path, damage, capsys):
    settings = f"{RECIPE} checkpoint.every_steps=2 checkpoint.keep=2"
    train(tmp_path / "whole", settings)
    train(tmp_path / "hurt", f"{settings} train.max_steps=4")
    damage(tmp_path / "hurt/checkpoints/step-00000004")
    shutil.copytree(tmp_path / "hurt/checkpoints/step-00000002", tmp_path / "hurt/checkpoints/step-00000006.partial")
    train(tmp_path / "hurt", settings)
    assert re.search("warning: .*step-00000004.*Skipping it", capsys.readouterr().err)
    assert_same_run(tmp_path / "whole", tmp_path / "hurt")


def test_a_full_disk_costs_no_checkpoint(tmp_path, monkeypatch):
    settings = "checkpoint.every_steps=2 checkpoint.keep=1"
    train(tmp_path, f"{settings} train.max_steps=2")

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(filesystem, "_write_item", full)
        with pytest.raises(InputError, match="the last checkpoint could not be written"):
            train(tmp_path, settings)
    assert re.search("WARNING .*could not be saved.*No space left", (tmp_path / "train.log").read_text())
    assert names(tmp_path) == ["step-00000002"]
    assert train(tmp_path, settings).progress.step == 10


def test_the_last_few_and_the_best_are_kept_without_links(tmp_path, monkeypatch):
    scores = iter([10.0, 50.0, 30.0, 50.0, 20.0])
    monkeypatch.setattr(
        loop.Trainer, "_validate", lambda *_: {"val_top1": next(scores), "val_top5": 0, "val_samples": 1}
    )
    for name in ("link", "symlink"):
        monkeypatch.delattr(os, name)
    train(tmp_path, "checkpoint.every_steps=1 checkpoint.keep=2 train.eval_every_steps=2")
    assert names(tmp_path) == ["step-00000004", "step-00000009", "step-00000010"]
    assert best_checkpoint(tmp_path).name == "step-00000004"


def test_a_background_save_holds_the_weights_of_its_own_step(tmp_path, monkeypatch):
    finished, go, write = train(tmp_path), threading.Event(), checkpoints.Checkpoints._write
    monkeypatch.setattr(checkpoints.Checkpoints, "_write", lambda *arguments: go.wait() and write(*arguments))
    before = full_state_dict(finished.experiment.task_model.model)
    finished.checkpoints.save(replace(last_checkpoint(tmp_path)[1], progress=Progress(11)))
    for parameter in finished.experiment.task_model.model.parameters():
        parameter.detach().zero_()
    go.set()
    assert finished.checkpoints.wait()
    assert_equal(full_state_dict(load_model(tmp_path / "checkpoints/step-00000011")[0]), before, 0)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_never_decides_silently(tmp_path):
    run = tmp_path / "run"
    train(run, "train.max_steps=3 checkpoint.every_steps=1")
    before = snapshot(run)
    refusals = {
        "optimizer.lr=0.5": r"different run: optimizer\.lr was 0\.05 and is 0\.5",
        "seed=1 train.batch_size=4": r"train\.batch_size was 8 and is 4; seed was 0 and is 1",
        "model.drop_path_rate=0.1": r"model\.drop_path_rate was None",
        "resume=false": "already holds a run, and resume is off",
        f"resume={tmp_path}/nowhere": "nowhere, which does not exist",
        f"resume={run}/checkpoints/step-00000002": "holds a run that does not end at",
    }
    for settings, message in refusals.items():
        with pytest.raises(InputError, match=message):
            train(run, settings)
        assert snapshot(run) == before
    train(run, "train.max_steps=3 model.drop_path_uniform=false")  # stating the default changes nothing
    train(tmp_path / "branch", f"resume={run}/checkpoints/step-00000002 train.max_steps=3")
    assert losses(tmp_path / "branch") == losses(run)[2:]
    assert train(run, "optimizer.lr=0.5 checkpoint.allow_changes=optimizer.lr").progress.step == 10

    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/config.yaml").write_text("mine: 1")
    with pytest.raises(InputError, match="files that vit2d did not write"):
        train(tmp_path / "foreign")
    with pytest.raises(InputError, match="cannot be written"):
        train(tmp_path / "foreign/config.yaml/below")


def second_job(output):
    with pytest.raises(InputError, match=r"another job is writing to .*: process \d+ on"):
        train(output)


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with closing(RunFolder(config(tmp_path), None)) as folder:
        folder.claim(1)
        on_ranks(1, second_job, tmp_path)


def signal_one_rank(folder, transport):
    update, settings = Optimization.update, f"{RECIPE} parallel.transport={transport}"
    late = transport == "native"
    for name, signalled_in, number in (("mid", 3, signal.SIGTERM), ("validating", 5, signal.SIGINT)):

        def signalling(self, step, wants_norm, signalled_in=signalled_in, number=number):
            if step == signalled_in and dist.get_rank() == 2:
                os.kill(os.getpid(), number)
            return update(self, step, wants_norm)

        # A late vote is read at the next chance: after the next step, or as the validation begins.
        stopped_at = signalled_in + 1 if late and name == "mid" else signalled_in
        with patch.object(Optimization, "update", signalling):
            assert train(folder / name, settings).progress.step == stopped_at
        assert last_checkpoint(folder / name)[1].progress.step == stopped_at
        train(folder / name, settings)
    train(folder / "whole", settings)


@pytest.mark.parametrize("transport", ["direct", "native"])
@pytest.mark.slow
def test_a_signal_to_one_rank_saves_and_stops_all(ranks, tmp_path, transport):
    ranks(4, signal_one_rank, tmp_path, transport)
    for name in ("mid", "validating"):
        assert_same_run(tmp_path / "whole", tmp_path / name)
        assert [record["step"] for record in metrics(tmp_path / name) if "val_top1" in record] == [5, 10]


def without_checksums(folder):
    """As vit2d 0.1 wrote it, so that a change gets past them."""
    path = folder / "checkpoint.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if "checksum" not in k}))
    return path


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_checkpoints_metadata_cannot_run_code(tmp_path):
    train(tmp_path / "run", "train.max_steps=1")
    metadata = tmp_path / "run/checkpoints/step-00000001/.metadata"
    metadata.write_bytes(pickle.dumps(Payload(tmp_path / "ran")).ljust(metadata.stat().st_size))
    without_checksums(metadata.parent)
    with pytest.raises(InputError, match=r"refers to posix\.mkdir"):
        load_model(tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_in_another_layout_is_refused_and_kept(tmp_path):
    train(tmp_path, "train.max_steps=2")
    path = without_checksums(tmp_path / "checkpoints/step-00000002")
    manifest = json.loads(path.read_text())
    manifest["layouts"]["blocks.1.attn.qkv.weight"]["order"] = [3, 0, 1, 2]  # with 3 heads, the same stored shape
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"stores blocks\.1\.attn\.qkv\.weight in another layout.*its order is"):
        train(tmp_path)
    assert names(tmp_path) == ["step-00000002"]
