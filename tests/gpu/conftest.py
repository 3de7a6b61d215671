from contextlib import closing

import pytest

from tests.support.fake_cuda import Simulator, what_is_missing


@pytest.fixture(scope="session")
def simulator():
    if missing := what_is_missing():
        pytest.skip(missing)
    with closing(Simulator()) as started:
        yield started
