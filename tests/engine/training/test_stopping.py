"""The vote on stopping."""

import time

from vit2d.engine.training.stopping import stop_requests
from vit2d.models.parallel import World


def ask_ahead_of_the_others(folder):
    """Rank 0 must get its answer before the others have voted, since they wait for its file."""
    world = World()
    with stop_requests(world, late=True) as requested:
        deadline = time.monotonic() + 20
        while world.rank and not (folder / "answered").exists():
            assert time.monotonic() < deadline, "the vote waited for the other ranks"
            time.sleep(0.01)
        answer = requested()
        (folder / "answered").touch()
    return answer


def test_a_late_vote_waits_for_no_rank(ranks, tmp_path):
    assert ranks(4, ask_ahead_of_the_others, tmp_path) == [False] * 4
