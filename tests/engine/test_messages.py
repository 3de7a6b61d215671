"""What reaches the user, and what does not."""

import sys
import warnings

import pytest

from tests.support.runs import cli, config, train
from vit2d.engine.monitoring.messages import on_terminal
from vit2d.engine.training.entry import run_config


def damage_a_run(folder):
    train(folder, "train.max_steps=2 checkpoint.every_steps=1")
    (folder / "checkpoints/step-00000002/checkpoint.json").write_text("{")


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_a_damaged_checkpoint_is_told_under_any_warnings_filter(tmp_path, capsys, action):
    damage_a_run(tmp_path)
    with warnings.catch_warnings(action=action, category=UserWarning):
        train(tmp_path, "train.max_steps=2")
    assert "Skipping it" in capsys.readouterr().err
    assert "Skipping it" in (tmp_path / "train.log").read_text()


def test_the_users_filter_still_holds_for_other_code_and_afterwards(capsys):
    with warnings.catch_warnings(action="ignore"):
        before = list(warnings.filters)
        with on_terminal(sys.stdout):
            warnings.warn("from elsewhere", stacklevel=1)
        assert warnings.filters == before
    assert capsys.readouterr().err == ""


def test_a_filter_that_a_python_config_sets_hides_nothing_either(tmp_path, capsys):
    damage_a_run(tmp_path)
    with on_terminal(sys.stdout):
        warnings.simplefilter("ignore")
        run_config(config(tmp_path, "train.max_steps=1"))
    assert "Skipping it" in capsys.readouterr().err


def test_other_commands_warn_under_the_filter_too(tmp_path, capsys):
    damage_a_run(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        _, _, errors = cli(capsys, "export", tmp_path, tmp_path / "out.safetensors")
    assert "Skipping it" in errors


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_a_run_of_one_step_gets_no_notice_from_timm(tmp_path, caplog, schedule):
    train(tmp_path, f"train.epochs=null train.max_steps=1 schedule.name={schedule}")
    assert not [record for record in caplog.records if record.name.startswith("timm")]
