"""status.json, when ranks write it at about the same time."""

from tests.support.runs import status_of
from vit2d.engine.training.status import Status


def test_a_save_on_rank_0_does_not_hide_the_failure_of_a_rank_that_ran_ahead(tmp_path):
    first, ahead = Status(tmp_path, rank=0), Status(tmp_path, rank=2)
    first.begin(0)
    ahead.fail(3, "the data is gone")
    first.note("running", 3)
    first.fail(3, "lost contact")
    assert [status_of(tmp_path)[key] for key in ("status", "cause", "rank")] == ["failed", "the data is gone", 2]

    again = Status(tmp_path, rank=0)
    assert again.begin(3).endswith("failed at step 3: the data is gone")
    again.note("running", 6)
    assert [status_of(tmp_path)[key] for key in ("status", "step")] == ["running", 6]
