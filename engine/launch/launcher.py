"""Starts torchrun on one node, on several, or under SLURM. A failed job is reported in a line, not a traceback."""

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
_COMMAND_OPTIONS = ("-m", "--config", "--set")
_SECONDS_TO_SAVE = 600
_SECONDS_OF_ONE_FAILURE = 20  # 30 s after a failure, torchrun itself kills the ranks that are left


def launch(arguments: Sequence[str]) -> int:
    """Runs torchrun in this process, and returns the exit status. See `torchrun_arguments` for the arguments."""
    try:
        arguments = torchrun_arguments(arguments)
    except OSError as error:
        print(f"error: {error.strerror}", file=sys.stderr)
        return 1
    # torchrun's parser would take the script's options, such as --nproc, for abbreviations of its own.
    script = next(i for i, word in enumerate(arguments) if word.endswith(".py") or arguments[i - 1] == "-m")
    parsed = torchrun.parse_args(arguments[: script + 1])
    parsed.training_script_args = arguments[script + 1 :]

    nproc = parsed.nproc_per_node
    if nproc.isdigit() and int(nproc) > 0:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // int(nproc))))
    elif not nproc.isalpha():  # torchrun also takes words, such as `gpu`
        print(f"error: --nproc should be a number from 1, not {nproc}", file=sys.stderr)
        return 2
    if not any(word.replace("_", "-").startswith("--signals-to-handle") for word in arguments[:script]):
        parsed.signals_to_handle = ",".join(number.name for number in _forwarded_signals())
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    # Rank 0 then holds the store, so the ranks can still agree on a save when a launcher is gone.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    logging.disable(logging.ERROR)

    try:
        torchrun.run(parsed)
    except ChildFailedError as error:
        _report_killed_rank(error)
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


def torchrun_arguments(arguments: Sequence[str]) -> list[str]:
    """Returns torchrun's command line, with defaults for the processes, the rendezvous and the script.

    `arguments` are torchrun's options, with `--nproc` allowed; then a script and its options, or train's options.
    """
    split = next((i for i, word in enumerate(arguments) if _starts_command(word)), len(arguments))
    options = [_expand_nproc(word) for word in arguments[:split]]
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


def _starts_command(word: str) -> bool:
    return word.endswith(".py") or word.partition("=")[0] in _COMMAND_OPTIONS


def _expand_nproc(word: str) -> str:
    """Spells out `--nproc`, which torchrun rejects as ambiguous."""
    name, equals, value = word.partition("=")
    return f"--nproc-per-node{equals}{value}" if name == "--nproc" else word


def _forwarded_signals() -> list[signal.Signals]:
    """Returns the signals that torchrun should pass on to the ranks."""
    signals = [*STOP_SIGNALS, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as nohup leaves it
        signals.remove(signal.SIGHUP)
    return signals


def _report_killed_rank(error: ChildFailedError) -> None:
    """Names a rank that a signal killed, unless torchrun sent it. Such a rank could not print an error itself."""
    first_failure = min(failure.timestamp for failure in error.failures.values())
    for rank, failure in error.failures.items():
        signal_number = -failure.exitcode
        is_late = failure.timestamp > first_failure + _SECONDS_OF_ONE_FAILURE
        killed_by_torchrun = signal_number == signal.SIGTERM or is_late
        if signal_number > 0 and not killed_by_torchrun:
            hint = ". If memory ran out, see `vit2d plan`." if signal_number == signal.SIGKILL else ""
            print(f"error: rank {rank} was ended by {failure.signal_name()}{hint}", file=sys.stderr)
            return
