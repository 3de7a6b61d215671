"""Runs a function on the ranks of one machine, in processes of their own."""

import atexit
import ctypes
import gc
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
_PRELOADED = [
    "vit2d.engine.training",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "matplotlib.figure",
    "sklearn.metrics",
]
_PRELOADED_FOR_TESTS = ["pytest", "peft", "networkx", "torch._inductor.compile_fx"]


@dataclass(frozen=True)
class Host:
    namespace: str | None = None
    interface: str = "lo"
    address: str = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], object], seconds: float = 200, pause: float = 0.1) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def children_of(pid: int) -> list[int]:
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def collect_garbage_seldom() -> None:
    """Collections take a tenth of the tests' time. In a fork they also copy every page that it shares."""
    gc.freeze()
    gc.set_threshold(50_000)
    atexit.register(gc.unfreeze)  # or Triton reports at the exit that its objects have leaked


def rank_context(afresh: bool = False) -> Any:
    """Ranks fork from a server that has imported torch once.

    The tests' further imports may start CUDA, which does not survive a fork. So tests on a GPU start afresh.
    """
    may_use_cuda = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    is_a_test = "PYTEST_CURRENT_TEST" in os.environ
    multiprocessing.set_forkserver_preload(_PRELOADED + _PRELOADED_FOR_TESTS if is_a_test else _PRELOADED)
    return multiprocessing.get_context("spawn" if afresh or (is_a_test and may_use_cuda) else "forkserver")


def join_job(rank: int, size: int, host: Host, address: str, port: int) -> None:
    """Sets up this process as torchrun would."""
    import torch

    # The fork server's children inherit its method, under which each progress bar's lock is reported as leaked.
    multiprocessing.set_start_method("fork", force=True)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": host.interface}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // size))


def on_ranks(
    size: int,
    function: Callable[..., Any],
    *arguments: Any,
    hosts: Sequence[Host] = (),
    with_colossalai: bool = False,
    timeout: float = 300,
) -> list[Any]:
    """Every rank's result. Raises the first rank's error, or an error for a hang.

    ColossalAI needs older libraries, so its ranks start afresh.
    """
    context = rank_context(afresh=with_colossalai)
    hosts = hosts or [Host()] * size
    meeting = (hosts[0].address, free_port())
    with tempfile.TemporaryDirectory() as folder:
        job = (pickle.dumps((function, arguments)), with_colossalai, Path(folder))
        processes = [
            context.Process(target=_rank_main, args=((rank, size, hosts[rank], *meeting), dict(os.environ), *job))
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


def _rank_main(
    seat: tuple[int, int, Host, str, int], environment: dict[str, str], job: bytes, with_colossalai: bool, folder: Path
) -> None:
    rank, _, host, *_ = seat
    if "PYTEST_CURRENT_TEST" in environment:  # in a benchmark, it would favour the ranks that are forked
        collect_garbage_seldom()
    try:
        os.environ.update(environment)
        if host.namespace:
            with open(f"/run/netns/{host.namespace}") as namespace:
                if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                    raise OSError(f"cannot enter the network namespace {host.namespace}")
        if with_colossalai:
            sys.path.insert(0, str(COLOSSALAI_FOLDER))
            sys.modules["kernels"] = None  # type: ignore[assignment]  # or bitsandbytes asks the Hub for one on import
            warnings.simplefilter("ignore")  # it uses hundreds of deprecated torch calls
        import torch

        join_job(*seat)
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
