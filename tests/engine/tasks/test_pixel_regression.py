"""Numbers for each pixel: the loss against plain torch, and the data's own units in every output."""

import json

import numpy as np
import onnxruntime
import pytest
import rasterio
import torch
from sklearn import metrics as sklearn_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.engine.tasks.test_references import step_and_validation
from tests.support.dense import PLACE, job, run_job, write_scenes
from tests.support.reference import assert_equal
from tests.support.runs import cli, losses, without_pictures
from tests.support.stored import PlainSegmenter
from tests.support.tasks import MODEL
from vit2d.engine import Predictor
from vit2d.models import InputError, load_model


def pairs(count, seed):
    generator = np.random.default_rng(seed)
    numbers = generator.normal([[[1000]], [[0]], [[-3]]], [[[200]], [[0.01]], [[1]]], (count, 3, 12, 12))
    numbers[generator.random(numbers.shape) < generator.random((count, 1, 1, 1))] = np.nan
    numbers[1] = np.nan
    return list(zip(generator.integers(256, size=(count, 12, 12, 3), dtype=np.uint8), np.float32(numbers), strict=True))


@pytest.mark.parametrize(
    ("processes", "parallel"), [(4, {"grid": "2x2"}), (4, {"grid": "2x2", "token_split": 2})], ids=str
)
def test_the_loss_is_the_mean_over_the_standardised_numbers_that_have_data(ranks, processes, parallel):
    training = pairs(9, 0)
    given = {
        "task": {"name": "pixel_regression", "detail": 2},
        "model": {"name": "vit_micro_2d_patch4_8", **MODEL, "arguments": {"dtype": torch.float64}},
        "data": {"source": "custom", "train": training, "val": pairs(3, 1)},
        "train": {"batch_size": 7, "shuffle": False},
        "parallel": parallel,
    }
    found = ranks(processes, step_and_validation, given)[0]
    reference = PlainSegmenter()
    reference.load_state_dict(found["state"])
    numbers = np.stack([mask for _, mask in training]).astype(np.float64)
    true = torch.tensor(
        (numbers - np.nanmean(numbers, (0, 2, 3), keepdims=True)) / np.nanstd(numbers, (0, 2, 3), keepdims=True)
    )[:7]
    loss = (reference(found["inputs"])[~true.isnan()] - true[~true.isnan()]).square().mean()
    loss.backward()
    assert_equal(found["loss"], loss.detach())
    assert_equal(found["gradients"], {name: p.grad for name, p in reference.named_parameters() if p.grad is not None})


def test_numbers_come_back_in_their_own_units_everywhere(tmp_path, capsys):
    masks = write_scenes(tmp_path, numbers=True)
    run = tmp_path / "run"
    run_job(job(tmp_path, "pixel_regression") | {"data.classes": ["height", "slope"]})
    assert {"val/predictions", "val/predictions_2"} <= set(
        EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]
    )
    assert cli(capsys, "eval", run, "--output", tmp_path / "scores.json")[0] == 0
    assert cli(capsys, "predict", run, tmp_path / "val/images", "--output", tmp_path / "out")[0] == 0
    written = []
    for index, record in enumerate(Predictor(run)(tmp_path / "val/images")):
        with rasterio.open(tmp_path / f"out/{index}.tif") as file:
            assert (file.transform, file.descriptions) == (PLACE["transform"], ("height", "slope"))
            written.append(file.read())
        np.testing.assert_array_equal(record["values"], written[-1])
    true, predicted = (np.concatenate([one.reshape(2, -1) for one in maps], axis=1) for maps in (masks, written))
    assert np.abs(predicted[0] - 1064).max() < 64
    for line, one, other in zip(
        json.loads((tmp_path / "scores.json").read_text())["classes"], true, predicted, strict=True
    ):
        pair = one[one != -9999], other[one != -9999]
        expected = [sklearn_metrics.mean_absolute_error(*pair), sklearn_metrics.root_mean_squared_error(*pair)]
        assert [line["mae"], line["rmse"]] == pytest.approx(expected, rel=1e-4)
        assert line["r2"] == pytest.approx(sklearn_metrics.r2_score(*pair), abs=1e-4)

    model, report = load_model(run, quiet=True)
    with rasterio.open(tmp_path / "val/images/1.tif") as file:
        images = report.preprocessing.normalise(torch.tensor(file.read()))[None]
    np.testing.assert_allclose(model.eval()(images)[0].detach(), written[1], rtol=1e-5)
    assert cli(capsys, "export", run, tmp_path / "m.onnx")[0] == 0
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["values"], {"images": images.numpy()})
    np.testing.assert_allclose(exported[0], written[1], rtol=1e-4)


@pytest.mark.slow
@without_pictures()
def test_a_run_on_scenes_resumes_on_another_grid(ranks, tmp_path):
    write_scenes(tmp_path, numbers=True)
    given = job(tmp_path, {"name": "pixel_regression", "decoder": "dpt"}, {"depth": 4}) | {"train.epochs": 2}
    whole = run_job(given | {"train.max_steps": None, "output": tmp_path / "whole"})
    run_job(given)
    resumed = ranks(4, run_job, given | {"train.max_steps": None, "parallel.token_split": 2})[0]
    assert len(losses(tmp_path / "run")) == 6
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), rel=1e-3)
    assert resumed.scores["val_rmse"] == pytest.approx(whole.scores["val_rmse"], rel=1e-3)


def test_a_constant_number_is_refused(tmp_path):
    rows = [(np.zeros((12, 12, 3), np.uint8), np.full((12, 12), 2.5))] * 4
    with pytest.raises(InputError, match=r"value is 2\.5, or has no data, in every pixel"):
        run_job(job(tmp_path, "pixel_regression") | {"data": {"source": "custom", "train": rows}})
