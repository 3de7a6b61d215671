"""A run follows its own record, and knows another experiment from itself."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.reference import assert_equal
from tests.support.runs import cli, losses, metrics, status_of, without_pictures, write_images
from vit2d.engine import train
from vit2d.engine.training.checkpoints import Checkpoints
from vit2d.engine.training.goal import Goal
from vit2d.models import InputError, full_state_dict, load_model
from vit2d.models.checkpoint import Progress, best_checkpoint

TINY = {"name": "vit_micro_2d_patch4_8", "depth": 1, "embed_dim": 8, "num_heads": 2}
JOB = {
    "model": TINY,
    "data": {"source": "folder", "root": "pets", "val_fraction": 0.25, "workers": 0},
    "train": {"batch_size": 6, "epochs": 3, "log_every": 1},
    "output": "run",
}
# Validation has the opposite labels, so the first score is the best.
OVERFITS = {"data.root": "opposed", "task.best": "val_loss", "optimizer.lr": 0.01, "train.epochs": 4}


@pytest.fixture(autouse=True)
def pets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "pets", {"cat": 8, "dog": 8})
    for folder, grey in {"train/cat": 0, "train/dog": 255, "val/cat": 255, "val/dog": 0}.items():
        Path("opposed", folder).mkdir(parents=True)
        for number in range(6):
            Image.new("RGB", (8, 8), (grey, 128, number)).save(f"opposed/{folder}/{number}.png")
    with without_pictures():
        yield


def weights_of(source):
    return full_state_dict(load_model(source, quiet=True)[0])


def test_other_data_under_the_same_names_is_refused_and_one_mended_file_is_not():
    train(JOB, {"train.max_steps": 1})
    shutil.copy("pets/dog/1.png", "pets/cat/0.png")
    train(JOB, {"train.max_steps": 2})
    write_images(Path("pets"), {"cat": 8, "dog": 8}, size=(9, 9))
    with pytest.raises(InputError, match="as many samples as before, but other ones"):
        train(JOB)


def test_another_fold_is_refused_and_a_dataset_with_random_transforms_is_not():
    whole = torch.utils.data.TensorDataset(torch.randn(12, 3, 8, 8), torch.arange(12) // 2 % 2)

    class Noisy(torch.utils.data.Subset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image + torch.randn(()), label

        __getitems__ = None

    def fold(held, steps):
        parts = {"train": Noisy(whole, range(1 - held, 12, 2)), "val": Noisy(whole, range(held, 12, 2))}
        data = {"source": "custom", "classes": ["a", "b"], "workers": 0, **parts}
        return train(JOB | {"data": data}, {"train.max_steps": steps})

    fold(0, 1)
    assert fold(0, 2).step == 2
    with pytest.raises(InputError, match="other ones"):
        fold(1, 3)


def test_a_changed_task_is_refused_and_a_new_comment_is_not():
    def run(scale, line, steps):
        Path("job.py").write_text(
            f"from vit2d.engine import Task\nSCALE = {scale}\nclass Mine(Task):\n    def loss(self, outputs, batch):\n"
            f"        return SCALE * {line}\ntask = Mine()\n"
        )
        return train("job.py", JOB | {"train.max_steps": steps})

    run(1, "outputs.square().sum(1)", 1)
    assert run(1, "outputs.square().sum(1)  # a reason", 2).step == 2
    for changed in ((2, "outputs.square().sum(1)"), (1, "outputs.abs().sum(1)")):
        with pytest.raises(InputError, match="the Task's code or numbers have changed"):
            run(*changed, 3)


def test_a_copy_of_a_run_continues_in_its_own_folder():
    train(JOB, {"train.max_steps": 1, "data.classes": ["cat", "dog"]})
    shutil.copytree("run", "copy")
    assert train("copy/config.yaml", {"train.max_steps": 2}).folder == Path("copy")
    assert len(losses("run")) == 1


def test_a_class_cannot_move_to_another_row_whatever_is_allowed():
    train(JOB, {"train.max_steps": 1})
    os.rename("pets/dog", "pets/canine")
    allowed = {"checkpoint.allow_changes": ["facts.", "data.classes"]}
    with pytest.raises(InputError, match="its classes are cat, dog, and the data's are canine, cat"):
        train(JOB, allowed)
    assert train(JOB, allowed | {"data.classes": ["cat", "canine"]}).finished


def test_a_name_with_a_no_break_space_is_read_back(capsys):
    os.rename("pets/cat", "pets/cat,\xa0wild")
    train(JOB, {"train.max_steps": 1, "data.classes": ["cat,\xa0wild", "dog"]})
    assert cli(capsys, "eval", "run")[0] == 0


def test_the_held_out_files_stay_the_same_when_files_and_a_val_folder_are_added(capsys):
    Path("data").mkdir()
    os.rename("pets", "data/train")
    loss = train(JOB, {"data.root": "data", "train.max_steps": 1}).scores["val_loss"]
    shutil.copy("data/train/dog/1.png", "data/train/cat/00.png")
    write_images(Path("data/val"), {"cat": 1, "dog": 1})
    assert cli(capsys, "eval", "run", "--output", "scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["loss"] == pytest.approx(loss, rel=1e-6)


def test_a_fine_tuning_run_goes_on_without_its_first_weights():
    train(JOB, {"output": "base", "train.max_steps": 1, "model.act_layer": "relu", "data.mean": 0.2})
    job = JOB | {"model": {"weights": "base"}}
    train(job, {"output": "whole"})
    train(job, {"train.max_steps": 2})
    shutil.rmtree("base")
    train(job)
    assert losses("run") == losses("whole")


def test_lora_on_a_run_outlasts_that_runs_pruning_and_a_move():
    train(JOB, {"output": "base", "train.max_steps": 1})
    job = JOB | {"model": {"weights": "base", "lora": {"rank": 2}}}
    train(job, {"output": "whole"})
    train(job, {"train.max_steps": 2})
    expected = weights_of("whole")
    shutil.rmtree("base")
    os.rename("run", "moved")
    train(job, {"output": "moved"})
    os.rename("moved", "moved again")
    assert_equal(weights_of("moved again"), expected, 0)
    assert_equal(weights_of("moved again/model.safetensors"), expected, 0)


def test_a_score_at_max_steps_can_be_the_best_and_leaves_patience_alone():
    goal, progress = Goal("val_top1", lower_is_better=False), Progress()
    for step, score, is_regular in ((1, 50, True), (2, 70, False), (3, 60, True), (4, 40, False)):
        progress.step = step
        goal.compete(progress, score, is_regular)
    assert (progress.best_step, progress.validations_since_best) == (2, 0)


def test_a_branch_takes_along_its_best_step():
    first = train(JOB, OVERFITS | {"train.max_steps": 6})
    branch = train(JOB, OVERFITS | {"output": "branch", "resume": "run"})
    assert branch.best_step == first.best_step < 6
    expected = weights_of(best_checkpoint("run"))
    shutil.rmtree("run")
    assert_equal(weights_of(best_checkpoint("branch")), expected, 0)


def test_a_best_step_that_could_not_be_saved_is_not_replaced_by_another(monkeypatch):
    best, commit = train(JOB, OVERFITS | {"output": "whole"}).best_step, Checkpoints._commit

    def full_disk(checkpoints, partial, final, manifest):
        if manifest["progress"]["step"] == best:
            raise OSError("No space left on device")
        commit(checkpoints, partial, final, manifest)

    monkeypatch.setattr(Checkpoints, "_commit", full_disk)
    train(JOB, OVERFITS)
    with pytest.raises(InputError, match=f"best step is {best}, and that checkpoint is not in"):
        best_checkpoint("run")


def test_a_run_that_stopped_early_stands_for_its_best_step_until_it_goes_on():
    result = train(JOB, OVERFITS | {"train.patience": 1})
    assert result.best_step < result.step < 8
    best = weights_of(best_checkpoint("run"))
    assert_equal(weights_of("run"), best, 0)
    assert_equal(load_file("run/model.safetensors"), best, 0)
    train(JOB, OVERFITS)
    train(JOB, OVERFITS | {"output": "whole"})
    assert_equal(weights_of("run"), weights_of("whole"), 0)


def test_max_steps_below_the_checkpoint_leaves_the_run_finished():
    train(JOB, {"train.max_steps": 3})
    with pytest.raises(InputError, match="already at step 3, and these settings end at step 2"):
        train(JOB, {"train.max_steps": 2})
    assert status_of("run")["status"] == "finished"


def test_a_run_that_diverged_before_any_checkpoint_may_start_with_a_lower_rate():
    with pytest.raises(InputError, match="not finite") as failure:
        train(JOB, {"optimizer.name": "sgd", "optimizer.lr": 1e30})
    assert "checkpoint" not in str(failure.value)
    train(JOB, {"optimizer.name": "sgd", "optimizer.lr": 0.01})
    assert [record["step"] for record in metrics("run")] == [1, 2, 3, 4, 5, 6]


def test_variables_stay_out_of_the_runs_files_and_a_new_value_is_noticed(monkeypatch, capsys):
    for name in ("secret-weights", "other-weights"):
        train(JOB, {"output": name, "train.max_steps": 1})
    os.rename("pets", "secret-data")
    monkeypatch.setenv("WEIGHTS", "secret-weights")
    monkeypatch.setenv("PETS", "secret-data")
    job = JOB | {"model": {"weights": "${WEIGHTS}"}, "data": JOB["data"] | {"root": "${PETS}"}}
    Path("job.yaml").write_text(json.dumps(job))
    train("job.yaml", {"train.max_steps": 1})
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"secret-" in path.read_bytes()]
    assert cli(capsys, "eval", "run")[0] == 0
    monkeypatch.setenv("WEIGHTS", "other-weights")
    with pytest.raises(InputError, match=r"model\.weights has another value than before"):
        train("job.yaml")
    monkeypatch.delenv("WEIGHTS")
    assert train("run/config.yaml", {"train.max_steps": 2}).step == 2
