"""The GPU benchmark's tiny form, so that the real one works when it is needed."""

import re
import sys

import pytest

from tests.support.runs import finish, start


@pytest.mark.slow
def test_the_tiny_form_prints_a_whole_report():
    status, output = finish(start(sys.executable, "-m", "benchmarks.gpu", "--tiny"), timeout=1300)
    assert status == 0 and "skipped" in output and "Problems" not in output, output
    for mode in ("eager", "compiled"):
        for name in (
            "B/16, timm",
            "B/16, vit2d",
            "L/16, timm",
            "L/16, vit2d",
            "one rank of 2x2",
            "vit2d 1x2",
            "vit2d 2x1",
        ):
            assert re.search(rf"{name}, {mode} \| \d+ \| [\d,]+ \|", output), (name, mode)
