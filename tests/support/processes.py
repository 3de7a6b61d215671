"""Runs a function on the ranks of one machine. The tests use this too."""

import ctypes
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COLOSSALAI_FOLDER = Path(sys.prefix, "peers", "colossalai")
_PRELOADED = ["vit2d.models", "torch._dynamo", "torch.utils.tensorboard", "matplotlib.figure"]


@dataclass(frozen=True)
class Host:
    namespace: str | None = None
    interface: str = "lo"
    address: str = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(
    size: int,
    function: Callable[..., Any],
    *arguments: Any,
    hosts: Sequence[Host] = (),
    with_colossalai: bool = False,
    timeout: float = 300,
) -> list[Any]:
    """Every rank's result. Raises the first rank's error, or an error for a hang.

    Ranks fork from a server that has imported torch once. ColossalAI needs older libraries, so its ranks start afresh.
    """
    multiprocessing.set_forkserver_preload(_PRELOADED)
    context: Any = multiprocessing.get_context("spawn" if with_colossalai else "forkserver")
    hosts = hosts or [Host()] * size
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": hosts[0].address, "MASTER_PORT": free_port()}
    with tempfile.TemporaryDirectory() as folder:
        job = (pickle.dumps((function, arguments)), with_colossalai, Path(folder))
        processes = [
            context.Process(target=_rank_main, args=(rank, hosts[rank], {**os.environ, **shared}, *job))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        codes = [None] * size
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        for error in sorted(Path(folder).glob("*.error")):
            raise RuntimeError(error.read_text())
        if codes != [0] * size:
            raise RuntimeError(f"ranks hung or crashed: exit codes {codes}")
        return [pickle.loads((Path(folder) / f"{rank}.result").read_bytes()) for rank in range(size)]


def simulate_peers(size: int, rank: int = 0) -> None:
    """Makes this process one rank of `size`. Collectives return at once, and move nothing."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


def _rank_main(rank: int, host: Host, shared: dict[str, Any], job: bytes, with_colossalai: bool, folder: Path) -> None:
    try:
        own = {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": host.interface}
        os.environ.update({name: str(value) for name, value in (shared | own).items()})
        if host.namespace:
            with open(f"/run/netns/{host.namespace}") as namespace:
                if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                    raise OSError(f"cannot enter the network namespace {host.namespace}")
        if with_colossalai:
            sys.path.insert(0, str(COLOSSALAI_FOLDER))
            warnings.simplefilter("ignore")  # it uses hundreds of deprecated torch calls
        import torch

        torch.set_num_threads(max(1, (os.cpu_count() or 1) // shared["WORLD_SIZE"]))
        function, arguments = pickle.loads(job)
        result = function(*arguments)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    except BaseException:
        (folder / f"{time.monotonic_ns()}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
