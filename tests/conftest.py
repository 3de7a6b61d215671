import os

import pytest

# These tests start more ranks than most machines have GPUs. test_cuda.py gives its own processes the GPUs back.
os.environ.setdefault("VIT2D_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIT2D_CACHE", str(tmp_path / "cache"))
