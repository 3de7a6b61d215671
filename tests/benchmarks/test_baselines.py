"""The trivial baselines stand in for the model, so they must follow what each task expects of it."""

import math
import re
import sys

import pytest

from tests.support.runs import finish, start, write_idx


@pytest.mark.slow
def test_every_baseline_is_scored(tmp_path):
    write_idx(tmp_path / "idx", compress=False)
    settings = [f"data.root={tmp_path}/idx", f"output={tmp_path}/run", "model.depth=1", "train.batch_size=1"]
    status, output = finish(start(sys.executable, "-m", "benchmarks.baselines", *settings))
    losses = dict(re.findall(r"^(\w+)\.yaml, .*loss (\d\S*)", output, re.MULTILINE))
    assert status == 0, output
    assert set(losses) == {"multilabel", "regression", "segmentation", "mae", "few_labels"}, output
    # Of 12 training pictures, classes 0 and 1 have two each. Validation has one each of classes 0 to 4.
    expected = -(2 * math.log(2 / 12) + 3 * math.log(1 / 12)) / 5
    assert float(losses["few_labels"]) == pytest.approx(expected, abs=1e-4)
