"""Runs torch's real CUDA code, and so vit2d's GPU path, on a machine without a GPU.

    python -m tests.support.fake_cuda [options] train --config quickstart.yaml    # any vit2d command
    python -m tests.support.fake_cuda [options] script.py [arguments]
    python -m tests.support.fake_cuda --world 4 --rank 3 --log logs train ...     # one rank of a job, then
    python -m tests.support.fake_cuda --compare logs                              # do the ranks' NCCL calls fit?
    python -m tests.support.fake_cuda --self-test                                 # planted mistakes must be caught

docs/testing.md says how it works, and what it cannot tell.
"""

from .build import what_is_missing
from .nccl_order import Deadlock, compare_nccl_logs
from .server import Simulator
from .settings import Settings

__all__ = ["Deadlock", "Settings", "Simulator", "compare_nccl_logs", "what_is_missing"]
