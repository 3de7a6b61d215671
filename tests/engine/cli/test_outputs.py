"""What `eval`, `predict` and `embed` may write over, and what they show meanwhile."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.runs import SAMPLES, cli, command
from vit2d.engine.monitoring import progress
from vit2d.models import InputError

IMAGES = "data/val/images"
CLASSIFIER = SAMPLES / "format-1/run"
ONE_AT_A_TIME = ("--set", "train.batch_size=1")


@pytest.fixture(autouse=True)
def among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "format-2", tmp_path / "sample"))


@pytest.mark.parametrize("words", [("predict", "regression", IMAGES), ("eval", "regression")])
def test_other_files_are_refused_before_the_work(capsys, words):
    Path("ages.csv").write_text("path,age\na.png,31.5\n")
    Path("labels.jsonl").write_text('{"path": "a.png", "label": "cat"}\n')
    theirs = ["data/train.csv", f"{IMAGES}/0.png", "regression/model.safetensors", "regression/config.yaml"]
    for path in map(Path, [*theirs, "regression/metrics.jsonl", "expected.json", "ages.csv", "labels.jsonl"]):
        before = path.read_bytes()
        status, _, errors = cli(capsys, *words, "--output", path)
        assert (status, path.read_bytes()) == (1, before)
        assert errors.startswith(f"error: {path} ")


def test_embed_keeps_another_archive(capsys):
    np.savez("x.npz", weights=[1])
    assert "already exists" in cli(capsys, "embed", "mae", IMAGES, "--output", "x.npz")[2]


@pytest.mark.parametrize("run", [CLASSIFIER, "multilabel", "regression"])
def test_predict_replaces_its_own_output(capsys, run):
    for name in ("p.csv", "p.json", "p.jsonl", "p.txt"):
        assert cli(capsys, "predict", run, IMAGES, "--output", name)[0] == 0
        looks_like_a_list = (run, name) == ("regression", "p.csv")
        assert cli(capsys, "predict", run, f"{IMAGES}/0.png", "--output", name)[0] == looks_like_a_list
        assert ("1.png" in Path(name).read_text()) == looks_like_a_list


def test_predictions_that_a_run_trains_on_stay(capsys):
    cli(capsys, "predict", "multilabel", IMAGES, "--output", "p.csv")
    shutil.copy("p.csv", "data/train.csv")
    assert "a list of the run's data" in cli(capsys, "predict", "multilabel", IMAGES, "--output", "data/train.csv")[2]


def refusal(*arguments):
    with pytest.raises(InputError) as error:
        command(*arguments)
    return str(error.value)


def test_all_ranks_refuse(ranks):
    assert all("already exists" in text for text in ranks(4, refusal, "eval", "mae", "--output", "expected.json"))


@pytest.mark.parametrize(
    ("words", "title"),
    [
        (("eval", "multilabel", "--output", "s.json"), "Scoring"),
        (("predict", "multilabel", IMAGES), "Predicting"),
        (("embed", "multilabel", IMAGES, "--output", "x.npz"), "Embedding"),
    ],
)
def test_progress_goes_to_standard_error(capsys, monkeypatch, words, title):
    _, results, errors = cli(capsys, *words, *ONE_AT_A_TIME)
    assert f"{title}: " not in errors
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    _, output, errors = cli(capsys, *words, *ONE_AT_A_TIME)
    assert output == results
    assert f"{title}: 2 of 3 samples" in errors
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, output, errors = cli(capsys, *words, *ONE_AT_A_TIME)
    assert output == results
    assert f"\r{title}:   0%" in errors


def test_only_rank_0_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "launched_rank", lambda: 1)
    assert list(progress.with_progress("ab", 2, "Title")) == ["a", "b"]
    assert capsys.readouterr() == ("", "")


def test_top_5_is_printed_only_for_more_than_five_classes(capsys):
    shutil.copytree(IMAGES, "digits/3")
    shutil.copytree("data/train/images", "digits/4")
    assert "top-5" in cli(capsys, "eval", CLASSIFIER, "--data", "digits")[1]  # the data has two of its ten
    text = cli(capsys, "eval", CLASSIFIER, "--data", "digits", "--knn", "--set", "data.val_fraction=0.4")[1]
    assert "top-1" in text.splitlines()[-1]
    assert "top-5" not in text
