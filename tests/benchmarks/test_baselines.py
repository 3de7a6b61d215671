"""The trivial baselines stand in for the model, so they must follow what each task expects of it."""

import math

import pytest

from benchmarks.baselines import BASELINES, scores
from tests.support.runs import write_idx


@pytest.fixture
def few_pictures(tmp_path):
    write_idx(tmp_path / "idx", compress=False)
    return [f"data.root={tmp_path}/idx", f"output={tmp_path}/run", "model.depth=1", "train.batch_size=1"]


@pytest.mark.parametrize("name", BASELINES)
def test_every_baseline_is_scored(name, few_pictures):
    found = scores(name, few_pictures)
    assert found["samples"] > 0 and math.isfinite(found["loss"])


def test_class_frequencies_have_the_loss_that_they_should(few_pictures):
    # Of 12 training pictures, classes 0 and 1 have two each. Validation has one each of classes 0 to 4.
    expected = -(2 * math.log(2 / 12) + 3 * math.log(1 / 12)) / 5
    assert scores("few_labels.yaml", few_pictures)["loss"] == pytest.approx(expected)
