"""Starting torchrun, on one node, on several, or under SLURM. It reports a failed job in a line, not a traceback."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

import torch
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

_RENDEZVOUS_OPTIONS = ("--nnodes", "--standalone", "--rdzv", "--master", "--node")


def torchrun_arguments(arguments: Sequence[str]) -> list[str]:
    """`arguments` are torchrun's options, with `--nproc` allowed; then a script and its options, or train's options."""
    starts_command = ("-m", "--config", "--set")
    split = next(
        (i for i, word in enumerate(arguments) if word.endswith(".py") or word.partition("=")[0] in starts_command),
        len(arguments),
    )
    options = [
        f"--nproc-per-node{w.removeprefix('--nproc')}" if w.partition("=")[0] == "--nproc" else w
        for w in arguments[:split]
    ]
    command = list(arguments[split:])
    processes = max(1, torch.cuda.device_count())
    if not command or command[0].startswith("--"):
        if not any(word.startswith("--config") for word in command):
            command, processes = ["--config", "quickstart.yaml", *command], 4
        command = ["-m", "vit2d.engine", "train", *command]
    if not any(option.startswith("--nproc") for option in options):
        options += ["--nproc-per-node", str(processes)]
    if not any(option.startswith(_RENDEZVOUS_OPTIONS) for option in options):
        options += _slurm_rendezvous() or ["--standalone", "--local-addr", "127.0.0.1"]
    return options + command


def launch(arguments: Sequence[str]) -> int:
    arguments = torchrun_arguments(arguments)
    # torchrun's parser would take the script's options, such as --nproc, for abbreviations of its own.
    script = next(i for i, word in enumerate(arguments) if word.endswith(".py") or arguments[i - 1] == "-m")
    parsed = torchrun.parse_args(arguments[: script + 1])
    parsed.training_script_args = arguments[script + 1 :]
    if not parsed.nproc_per_node.isalpha() and not (parsed.nproc_per_node.isdigit() and int(parsed.nproc_per_node)):
        print(f"error: --nproc should be a number from 1, not {parsed.nproc_per_node}", file=sys.stderr)
        return 2
    if parsed.nproc_per_node.isdigit():
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // int(parsed.nproc_per_node))))
    # Restarted ranks must not find the addresses of the dead ones in a store that outlived them.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    logging.disable(logging.ERROR)
    try:
        torchrun.run(parsed)
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and -failure.exitcode != signal.SIGTERM:
                hint = ". If memory ran out, see `vit2d plan`." * (-failure.exitcode == signal.SIGKILL)
                print(f"error: rank {rank} was ended by {failure.signal_name()}{hint}", file=sys.stderr)
                break
        return 1
    except SignalException as error:
        return 128 + error.sigval
    except (RendezvousError, DistError) as error:
        print(f"error: the nodes could not meet: {error or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


def _slurm_rendezvous() -> list[str]:
    nodes = os.environ.get("SLURM_STEP_NUM_NODES", "1")
    if nodes == "1":
        return []
    listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    first = subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split()[0]
    job = os.environ["SLURM_JOB_ID"]
    port = 20000 + int(job) % 10000  # jobs that share a node need different ports
    return ["--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"{first}:{port}", "--rdzv-id", job]


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1:]))
