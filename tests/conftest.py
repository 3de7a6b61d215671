import os

import pytest

from tests.support.pool import Pools

# These tests start more ranks than most machines have GPUs. gpu/test_cuda.py gives its own processes the GPUs back.
os.environ.setdefault("VIT2D_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIT2D_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """torch would reuse kernels that it cached for another processor's vector width, and they give wrong results."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def ranks():
    pools = Pools()
    yield pools
    pools.close()
