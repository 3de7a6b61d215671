"""Runs a function on real gloo processes. They fork from a server that has imported torch once."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["vit2d.models", "torch._dynamo", "torch.utils.tensorboard", "matplotlib.figure", "pytest"]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(rank, size, port, folder, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        result = function(*arguments)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    except BaseException:
        Path(folder, f"{time.monotonic_ns()}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))
    os._exit(0)


def on_ranks(size, function, *arguments, timeout=300):
    """Every rank's result. A failure or a hang on any rank fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, size, port, folder, function, arguments))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            codes = [process.exitcode for process in processes]
            if None not in codes or any(codes):
                break
            time.sleep(0.05)
        for process in processes:
            process.kill()
            process.join()
        errors = sorted(Path(folder).glob("*.error"))
        assert not errors, errors[0].read_text()
        assert codes == [0] * size, f"ranks hung or crashed: exit codes {codes}"
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(size)]
