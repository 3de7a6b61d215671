"""The entry point of the `vit2d` command. It imports torch only after the options and the config's keys are checked."""

import io
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

from ..launch import importing_torch, join_tasks, quiet_interrupts, stop_with_the_launcher
from ..printable import printable_lines
from .options import build_parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default that of this process, and returns its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    options = build_parser().parse_args(arguments)
    stop_with_the_launcher()
    with quiet_interrupts():
        if _report_config_error(options):
            return 1
    if _runs_on_ranks(options) and options.nproc > 1 and "WORLD_SIZE" not in os.environ:
        return _launch_ranks(options, arguments)
    return _run_command(options)


def _runs_on_ranks(options: Namespace) -> bool:
    """Returns whether the command can run on several ranks. `plan` has --nproc too, but only estimates for them."""
    return hasattr(options, "nproc") and options.command != "plan"


def _report_config_error(options: Namespace) -> bool:
    """Prints the first mistake in the options' config, once per node, and returns whether there is one."""
    # Imported here, so that `--help` does not wait for pydantic.
    from ...models.errors import InputError
    from ..config import check_early

    is_whole = options.command in ("train", "data", "verify")
    try:
        check_early(getattr(options, "config", None), getattr(options, "set", []), is_whole)
    except InputError as error:
        if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
            print(printable_lines(f"error: {error}"), file=sys.stderr, flush=True)
        else:
            time.sleep(1)  # torchrun ends all ranks once one exits, and the first may still be writing
        return True
    return False


def _launch_ranks(options: Namespace, arguments: list[str]) -> int:
    """Starts torchrun, each of whose ranks runs the same command line."""
    with importing_torch():
        from ..launch.launcher import launch

    restarts = getattr(options, "max_restarts", 0)
    return launch(["--nproc", str(options.nproc), "--max-restarts", str(restarts), "-m", "vit2d.engine", *arguments])


def _run_command(options: Namespace) -> int:
    """Calls the function of commands.py that has the command's name."""
    with importing_torch():
        from ..launch.failure import run_reporting_failure
        from ..monitoring import on_terminal
        from . import commands

    def run() -> int | None:
        if _runs_on_ranks(options):
            join_tasks()
        return getattr(commands, options.command)(options)

    # A class or file name that the terminal cannot encode must not end a run.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    # The other commands keep standard output for their results.
    with on_terminal(sys.stdout if options.command == "train" else sys.stderr):
        return run_reporting_failure(run)
