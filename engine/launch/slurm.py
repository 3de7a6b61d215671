"""Reads the nodes and tasks of a SLURM step. The launcher imports this, so it must not import the models."""

import errno
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path


def join_tasks() -> None:
    """Gives the tasks of a plain `srun` the variables that torchrun would, so that they become one job."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    is_a_shell = "SLURM_PTY_PORT" in os.environ  # of `srun --pty`, whose other tasks run nothing
    if tasks == 1 or is_a_shell or "WORLD_SIZE" in os.environ:
        return
    tasks_by_node = _tasks_by_node()
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["WORLD_SIZE"] = str(tasks)
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    os.environ["LOCAL_WORLD_SIZE"] = tasks_by_node[int(os.environ["SLURM_NODEID"])]
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = "127.0.0.1" if len(tasks_by_node) == 1 else _address(0)
    os.environ.setdefault("MASTER_PORT", str(_port()))


def rendezvous_options() -> list[str]:
    """Returns torchrun's options for one launcher on each node of the step, or none if there is one node."""
    nodes = os.environ.get("SLURM_STEP_NUM_NODES", "1")
    this_node = int(os.environ.get("SLURM_NODEID", 0))
    if nodes == "1":
        return []
    options = {
        "nnodes": nodes,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"{_address(0)}:{_port()}",
        "rdzv-id": os.environ["SLURM_JOB_ID"],
        "rdzv-conf": f"is_host={int(this_node == 0)}",
        "local-addr": _address(this_node),
    }
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def ask_for_requeue() -> None:
    """Creates the file that makes launch.sh requeue the job. Only the batch script's node has its folder."""
    path = os.environ.get("VIT2D_REQUEUE_FILE")
    if path:
        with suppress(OSError):
            Path(path).touch()


def _tasks_by_node() -> list[str]:
    """Returns each node's number of tasks. SLURM writes 2, 2, 2, 1 as `2(x3),1`."""
    counts = []
    for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"]):
        counts += [count] * int(nodes or 1)
    return counts


def _address(node: int) -> str:
    """Returns the address of the step's node of that index. A node's name need not be a host name."""
    name = _scontrol("hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[node]
    found = re.search(r"NodeAddr=(\S+)", _scontrol("node", name))
    return found[1] if found else name


def _port() -> int:
    """Returns the rendezvous port, which differs between the jobs and steps that share a node."""
    return 20000 + (int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ.get("SLURM_STEP_ID", 0))) % 10000


def _scontrol(*what: str) -> str:
    try:
        return subprocess.run(["scontrol", "show", *what], check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise OSError(errno.EHOSTUNREACH, f"scontrol did not tell where this job's nodes are: {error}") from None
