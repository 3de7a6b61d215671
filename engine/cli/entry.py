"""Reporting a mistake in a config before the seconds that torch takes to import."""

import io
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

from ..launch import stop_with_the_launcher
from ..launch.torch_import import importing_torch, quiet_interrupts
from ..printable import printable_lines
from .options import _parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    options = _parser().parse_args(arguments)
    stop_with_the_launcher()
    with quiet_interrupts():
        if has_early_error(options):
            return 1
    if options.command != "plan" and getattr(options, "nproc", 1) > 1 and "WORLD_SIZE" not in os.environ:
        with importing_torch():
            from ..launch.launcher import launch

        restarts = ["--max-restarts", str(getattr(options, "max_restarts", 0))]
        return launch(["--nproc", str(options.nproc), *restarts, "-m", "vit2d.engine", *arguments])
    with importing_torch():
        from ..launch import join_tasks
        from ..launch.failure import run_reporting_failure
        from ..monitoring import on_terminal
        from . import commands

    def run() -> int | None:
        if options.command != "plan" and hasattr(options, "nproc"):
            join_tasks()
        return getattr(commands, options.command)(options)

    # A class or file name that the terminal cannot encode must not end a run.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    # The other commands keep standard output for their results.
    with on_terminal(sys.stdout if options.command == "train" else sys.stderr):
        return run_reporting_failure(run)


def has_early_error(options: Namespace) -> bool:
    """Prints the first mistake in the options' config, once on each node, and returns whether there is one."""
    from ...models.errors import InputError
    from ..config import check_early

    try:
        is_whole = options.command in ("train", "data", "verify")
        check_early(getattr(options, "config", None), getattr(options, "set", []), is_whole)
    except InputError as error:
        if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
            print(printable_lines(f"error: {error}"), file=sys.stderr, flush=True)
        else:
            time.sleep(1)  # torchrun ends all ranks once one exits, and the first may still be writing
        return True
    return False
