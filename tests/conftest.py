import os
from contextlib import closing
from importlib.metadata import version

import pytest

from tests.support.fake_cuda import Simulator, what_is_missing
from tests.support.pool import Pools, pool_size
from tests.support.processes import collect_garbage_seldom

# These tests start more ranks than most machines have GPUs. gpu/test_cuda.py gives its own processes the GPUs back.
os.environ.setdefault("VIT2D_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The tests run side by side on tiny tensors, where more threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_modifyitems(items):
    """Within a file, tests that take as many ranks follow each other, and so share them."""
    files = list(dict.fromkeys(test.path for test in items))
    items.sort(key=lambda test: (files.index(test.path), pool_size(test)))
    collect_garbage_seldom()


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIT2D_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Every session compiles afresh, so that no cached graph hides a change in the compiler's input."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # which the workers of one session share
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "kernels")


@pytest.fixture(scope="session")
def ranks():
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def simulator():
    if missing := what_is_missing():
        pytest.skip(missing)
    with closing(Simulator()) as started:
        yield started


def pytest_report_header():
    return f"torch {version('torch')}"
