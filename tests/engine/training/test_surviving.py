"""Failures that must cost no work: of storage, data, workers, logs and the user's own code."""

import errno
import multiprocessing
import os
import random
import re
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.processes import is_alive, on_ranks, wait_until
from tests.support.reference import assert_equal
from tests.support.runs import (
    config,
    last_checkpoint,
    losses,
    metrics,
    prepared,
    run_to_end,
    status_of,
    train,
    train_each,
    write_images,
)
from vit2d.engine.tasks import task_for
from vit2d.engine.training import run_config
from vit2d.engine.training.optimization import Optimization
from vit2d.models import InputError
from vit2d.models.checkpoint import Checkpoint, DamagedCheckpoint, checksums, reader
from vit2d.models.weights import open_weights


def saved_step(output):
    return last_checkpoint(output)[1].progress.step


def before_update(step, action):
    update = Optimization.update

    def acting(self, number, wants_norm):
        if number == step:
            action()
        return update(self, number, wants_norm)

    return patch.object(Optimization, "update", acting)


def test_every_flipped_bit_is_found_by_the_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 1000)
    train(tmp_path, "train.max_steps=2")
    chance, folder = random.Random(0), tmp_path / "checkpoints/step-00000002"
    tensors = last_checkpoint(tmp_path)[0]
    for path in sorted(folder.iterdir()) * 25:
        sound = path.read_bytes()
        flipped = bytearray(sound)
        flipped[chance.randrange(len(sound))] ^= 1 << chance.randrange(8)
        path.write_bytes(flipped)
        with pytest.raises(DamagedCheckpoint):
            Checkpoint.open(folder).load_into(tensors)
        path.write_bytes(sound)
    Checkpoint.open(folder).load_into(tensors)


@pytest.mark.slow
def test_replicas_share_the_writing_and_any_rank_can_meet_the_damage(ranks, tmp_path):
    settings = "checkpoint.every_steps=2 parallel.grid=1x2"
    ranks(4, train_each, tmp_path, {"whole": settings, "hurt": f"{settings} train.max_steps=4"})
    files = sorted((tmp_path / "hurt/checkpoints/step-00000004").glob("*.distcp"))
    sizes = [path.stat().st_size for path in files]
    assert len(files) == 4
    assert min(sizes) > max(sizes) / 3
    files[3].write_bytes(files[3].read_bytes()[:-900] + b"\1" + files[3].read_bytes()[-899:])
    ranks(4, train_each, tmp_path, {"hurt": settings})
    assert "Resumed after step 2" in (tmp_path / "hurt/train.log").read_text()
    assert_equal(last_checkpoint(tmp_path / "hurt")[0], last_checkpoint(tmp_path / "whole")[0], 0)


@pytest.mark.parametrize("name", ["checkpoint.json", ".metadata", "__0_0.distcp"])
def test_a_read_error_is_tried_again_and_never_counts_as_damage(tmp_path, monkeypatch, name):
    train(tmp_path, "train.max_steps=4 checkpoint.every_steps=2")
    monkeypatch.setattr(reader, "_PAUSES", (0, 0))
    opening, failures = Path.open, [100]

    def failing(path, *arguments, **options):
        if path.name == name and path.parent.name == "step-00000004" and failures[0]:
            failures[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return opening(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing)
    with pytest.raises(InputError, match="step-00000004 cannot be read: Input/output error"):
        train(tmp_path)
    failures[0] = 2
    train(tmp_path)
    assert "Resumed after step 4" in (tmp_path / "train.log").read_text()
    assert not list(tmp_path.glob("*/*.damaged"))


def test_a_checkpoint_that_is_being_read_is_not_pruned(tmp_path):
    train(tmp_path, "train.max_steps=2 checkpoint.keep=1")
    expected, weights = last_checkpoint(tmp_path)[0]["model.norm.bias"], open_weights(tmp_path)
    train(tmp_path, "train.max_steps=4 checkpoint.keep=1")
    assert weights.tensors["norm.bias"].load().flatten().equal(expected.flatten())
    del weights
    train(tmp_path, "train.max_steps=6 checkpoint.keep=1")
    assert not (tmp_path / "checkpoints/step-00000002").exists()


def images(root, more=""):
    write_images(root, {"train/a": 16, "train/b": 17, "val/a": 3, "val/b": 3})
    return f"data.source=folder data.root={root} {more}"


def lose_the_data(folder, settings):
    def move():
        if not dist.is_initialized() or dist.get_rank() == 0:
            (folder / "data").rename(folder / "away")

    with before_update(2, move), pytest.raises(InputError, match="the data has gone away"):
        train(folder / "run", settings)


@pytest.mark.parametrize("more", ["parallel.transport=direct", "parallel.transport=native data.workers=0"])
@pytest.mark.slow
def test_data_that_goes_away_is_not_skipped(ranks, tmp_path, more):
    settings = images(tmp_path / "data", f"data.skip_damaged=true {more}")
    ranks(4, lose_the_data, tmp_path, settings)
    status = status_of(tmp_path / "run")
    assert status["status"] == "failed"
    assert "gone away" in status["cause"]
    assert saved_step(tmp_path / "run") == status["step"] >= 2
    (tmp_path / "away").rename(tmp_path / "data")
    train_each(tmp_path, {"run": settings, "whole": settings})
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)


def test_a_bad_validation_file_does_not_cost_the_epoch(tmp_path):
    settings, run = images(tmp_path / "data"), tmp_path / "run"
    (tmp_path / "data/val/b/1.png").write_bytes(b"")
    with pytest.raises(InputError, match="is empty"):
        train(run, settings)
    assert saved_step(run) == 5
    train(run, f"{settings} data.skip_damaged=true")
    assert [record["step"] for record in metrics(run) if "val_top1" in record] == [5, 10]
    assert len(metrics(run)) == 10


def fail_in_the_loss(output):
    experiment = prepared(output)
    loss = experiment.task_model.task.loss
    experiment.task_model.task.loss = lambda outputs, batch: loss(outputs, batch) if batch.step < 4 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_to_end(experiment)


def fail_in_the_callback(output):
    with pytest.raises(ZeroDivisionError if os.environ["RANK"] == "0" else InputError, match="division by zero"):
        run_config(config(output), on_log=lambda record: 1 / (record["step"] - 2))


@pytest.mark.parametrize("failing", [fail_in_the_loss, fail_in_the_callback])
@pytest.mark.slow
def test_an_error_in_the_users_code_is_raised_after_a_save(tmp_path, failing):
    on_ranks(2, failing, tmp_path / "run")
    assert saved_step(tmp_path / "run") == 3
    assert "division by zero" in status_of(tmp_path / "run")["cause"]
    train_each(tmp_path, {"run": "", "whole": ""})
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "was ended by SIGKILL"), (lambda: time.sleep(99), "gave no batch")],
)
def test_a_dead_or_stuck_worker_is_one_message_after_a_save(tmp_path, trouble, message):
    experiment = prepared(tmp_path, "data.workers=1 parallel.timeout=4")
    sample = experiment.batches._sample
    experiment.batches._sample = lambda step, *rest: (time.sleep(0.5), trouble()) if step == 4 else sample(step, *rest)
    with pytest.raises(InputError, match=message):
        run_to_end(experiment)
    assert saved_step(tmp_path) == 3


@pytest.mark.parametrize("step", [2, 7])
def test_frozen_workers_neither_cost_the_work_nor_stay(tmp_path, step):
    """At step 2 the frozen one has tensors to hand over. At step 7 the validation's is frozen too."""
    others, frozen = set(multiprocessing.active_children()), []

    def freeze_all():
        time.sleep(0.3)
        frozen.extend(worker.pid for worker in set(multiprocessing.active_children()) - others)
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)

    with before_update(step, freeze_all), pytest.raises(InputError, match="gave no batch"):
        train(tmp_path, "data.workers=1 parallel.timeout=6 train.epochs=3")
    assert saved_step(tmp_path) >= step
    wait_until(lambda: not any(map(is_alive, frozen)), 5)


def test_a_resume_that_fails_says_so_in_the_folder(tmp_path):
    train(tmp_path, "train.max_steps=2")
    path = tmp_path / "checkpoints/step-00000002/.metadata"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(InputError, match="no earlier checkpoint"):
        train(tmp_path)
    assert status_of(tmp_path)["status"] == "failed"
    assert "checksum" in (tmp_path / "train.log").read_text()
    assert (tmp_path / "model.safetensors").exists()


def test_logs_and_pictures_never_end_a_run(tmp_path):
    opening, is_full = Path.open, []

    def failing(path, mode="r", *arguments, **options):
        return opening(Path("/dev/full") if is_full and mode == "ab" else path, mode, *arguments, **options)

    with (
        patch.object(Path, "open", failing),
        patch.object(type(task_for(config(tmp_path).task)), "pictures", lambda *_: 1 / 0),
        before_update(2, lambda: is_full.append(True)),
        before_update(7, is_full.clear),
    ):
        train(tmp_path, pictures=True)
    log = (tmp_path / "train.log").read_text()
    assert "cannot be written for now: No space left" in log
    assert "the pictures could not be drawn" in log
    charted = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in charted] == [record["step"] for record in metrics(tmp_path)] == list(range(1, 11))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_the_status_tells_stopped_from_finished(tmp_path, number):
    train(tmp_path, "train.max_steps=2")
    assert status_of(tmp_path)["status"] == "finished"
    seen, before = [], signal.signal(number, signal.SIG_DFL)
    with before_update(4, lambda: (seen.append(status_of(tmp_path)), os.kill(os.getpid(), number))):
        train(tmp_path)
    signal.signal(number, before)
    assert (seen[0]["status"], seen[0]["pid"]) == ("running", os.getpid())
    assert [status_of(tmp_path)[key] for key in ("status", "step", "cause")] == ["stopped", 4, number.name]
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.previous.safetensors"]
    train(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert re.search(f"Restarting: .* stopped at step 4: {number.name}", (tmp_path / "train.log").read_text())


def dawdle():
    time.sleep(60)


def hang(output, how):
    with before_update(3, lambda: dist.get_rank() == 1 and how()):
        train(output, "parallel.timeout=5")


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("how", [dawdle, freeze])
@pytest.mark.slow
def test_a_hang_names_the_rank_that_the_others_wait_for(tmp_path, how):
    with pytest.raises(RuntimeError, match=r"the others wait for rank 1[.,]"):
        on_ranks(3, hang, tmp_path, how, timeout=50)
    assert "the others wait for rank 1" in status_of(tmp_path)["cause"]
    assert how is freeze or "in dawdle" in next(tmp_path.glob("hangs/*/rank-1.txt")).read_text()
