"""Starting torchrun, on one node, on several, or under SLURM. It reports a failed job in a line, not a traceback."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

import torch
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from . import slurm
from .signals import STOP_SIGNALS

_RENDEZVOUS_OPTIONS = ("--nnodes", "--standalone", "--rdzv", "--master", "--node")
_SECONDS_TO_SAVE = 600
_SECONDS_OF_ONE_CAUSE = 20  # 30 s after a failure, torchrun itself kills the ranks that are left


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
            # The quickstart shows a 2x2 grid on any machine.
            device = [] if processes >= 4 or options else ["--set", "parallel.device=cpu"]
            command = ["--config", "quickstart.yaml", *device, *command]
            processes = 4
        command = ["-m", "vit2d.engine", "train", *command]
    if not any(option.startswith("--nproc") for option in options):
        options += ["--nproc-per-node", str(processes)]
    if not any(option.startswith(_RENDEZVOUS_OPTIONS) for option in options):
        options += slurm.rendezvous_options() or ["--standalone", "--local-addr", "127.0.0.1"]
    return options + command


def launch(arguments: Sequence[str]) -> int:
    try:
        arguments = torchrun_arguments(arguments)
    except OSError as error:
        print(f"error: {error.strerror}", file=sys.stderr)
        return 1
    # torchrun's parser would take the script's options, such as --nproc, for abbreviations of its own.
    script = next(i for i, word in enumerate(arguments) if word.endswith(".py") or arguments[i - 1] == "-m")
    parsed = torchrun.parse_args(arguments[: script + 1])
    parsed.training_script_args = arguments[script + 1 :]
    if not parsed.nproc_per_node.isalpha() and not (parsed.nproc_per_node.isdigit() and int(parsed.nproc_per_node)):
        print(f"error: --nproc should be a number from 1, not {parsed.nproc_per_node}", file=sys.stderr)
        return 2
    if parsed.nproc_per_node.isdigit():
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // int(parsed.nproc_per_node))))
    if not any(word.replace("_", "-").startswith("--signals-to-handle") for word in arguments[:script]):
        passed_on = [*STOP_SIGNALS, signal.SIGQUIT]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as nohup leaves it
            passed_on.remove(signal.SIGHUP)
        parsed.signals_to_handle = ",".join(number.name for number in passed_on)
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    # Rank 0 then holds the store, so the ranks can still agree on a save when a launcher is gone.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    logging.disable(logging.ERROR)
    try:
        torchrun.run(parsed)
    except ChildFailedError as error:
        first = min(failure.timestamp for failure in error.failures.values())
        for rank, failure in error.failures.items():
            is_torchruns_doing = (
                -failure.exitcode == signal.SIGTERM or failure.timestamp > first + _SECONDS_OF_ONE_CAUSE
            )
            if failure.exitcode < 0 and not is_torchruns_doing:
                hint = ". If memory ran out, see `vit2d plan`." if -failure.exitcode == signal.SIGKILL else ""
                print(f"error: rank {rank} was ended by {failure.signal_name()}{hint}", file=sys.stderr)
                break
        return 1
    except SignalException as error:
        # launch.sh's srun answers a failed node by killing the others, which may still be saving.
        return 0 if "VIT2D_REQUEUE_FILE" in os.environ else 128 + error.sigval
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (RendezvousError, DistError) as error:
        print(f"error: the nodes could not meet: {error or type(error).__name__}", file=sys.stderr)
        return 1
    return 0
