"""The simulator's command line."""

import argparse
import os
import runpy
import sys
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

from . import Deadlock, Settings, compare_nccl_logs, what_is_missing
from . import __doc__ as usage
from .build import preload_environment

_MOST_LINES = 25


def main():
    parser = _parser()
    options = parser.parse_args()
    if options.compare:
        return _compare(options.compare)
    if not options.command and not options.self_test:
        parser.error("name a script or a vit2d command")
    if not 0 <= options.rank < options.world:
        parser.error(f"a world of {options.world} has no rank {options.rank}")
    if missing := what_is_missing():
        return f"error: {missing}"
    if options.self_test:
        return _self_test()
    preload = preload_environment()
    if os.environ.get("LD_PRELOAD") != preload["LD_PRELOAD"]:
        os.execve(sys.executable, sys.orig_argv, os.environ | preload)
    return _simulate(options)


def _parser():
    parser = argparse.ArgumentParser(
        "python -m tests.support.fake_cuda", description=usage, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--no-values", dest="values", action="store_false", help="host code alone: for compiling and full sizes")
    add("--no-triton", dest="triton", action="store_false", help="skip the compiling of Triton's kernels")
    add("--world", type=int, help="the number of ranks in the job")
    add("--rank", type=int, help="the one that this process plays")
    add("--sm", type=int, help="compute capability: 80 is an A100 (the default), 90 an H100, 75 a T4")
    add("--memory-gb", type=float, help="the device's memory (default 80)")
    add("--driver", type=int, help="the driver's CUDA version: 12040 is too old")
    add("--check-finite", action="store_true", help="stop at the first value that is not finite")
    add("--waits", action="store_true", help="list where the host waited for the device")
    add("--log", type=Path, metavar="FOLDER", help="write this rank's NCCL calls there")
    add("--compare", type=Path, metavar="FOLDER", help="check the NCCL calls of all ranks against each other")
    add("--self-test", action="store_true", help="run the tests of planted mistakes")
    add("command", nargs=argparse.REMAINDER, help="a script or a vit2d command, with its arguments")
    parser.set_defaults(**vars(Settings()))
    return parser


def _compare(folder):
    try:
        print(f"The ranks agree on {compare_nccl_logs(folder):,} collectives, in an order that cannot deadlock.")
    except (Deadlock, FileNotFoundError) as error:
        return f"error: {error}"
    return 0


def _self_test():
    import pytest

    return pytest.main(["-q", str(Path(__file__).parents[2] / "gpu/test_simulator.py")])


def _simulate(options):
    import torch

    from .simulation import simulated_gpu

    settings = Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})
    with simulated_gpu(settings) as device, device.counting_waits() if options.waits else nullcontext() as waits:
        status = _run(options.command)
    print(
        f"Simulated GPU: {device.launches:,} launches; at most {torch.cuda.max_memory_allocated() / 1e6:,.0f} MB "
        f"allocated and {torch.cuda.max_memory_reserved() / 1e6:,.0f} MB reserved; "
        + (f"{device.races.total()} races" if settings.values else "no values, so races were not looked for")
    )
    for kind, found in (("attention", device.attention_kernels), ("race", device.races), ("wait", waits)):
        for line, times in found.most_common(_MOST_LINES) if found else []:
            print(f"  {kind} x{times}: {line}")
    return status or int(bool(device.races))


def _run(command):
    if command[0].endswith(".py"):
        sys.argv = command
        try:
            runpy.run_path(command[0], run_name="__main__")
        except SystemExit as end:
            return end.code
        return 0
    from vit2d.engine.cli import main as vit2d

    return vit2d(command)


if __name__ == "__main__":
    sys.exit(main())
