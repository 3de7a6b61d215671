"""Ranks that stay alive from one test to the next, and tests that run on them."""

import functools
import importlib
import inspect
import multiprocessing.connection
import os
import pickle
import re
import signal
import time
import traceback

import pytest

from .processes import Host, collect_garbage_seldom, free_port, join_job, rank_context

_LARGEST_KEPT = 4  # most tests take up to four ranks


class Pool:
    """The ranks of one job. They are ended after an error, since some may be inside a collective.

    Between tests they are paused: each gloo group has a thread that would wake a hundred times a second.
    """

    def __init__(self, size):
        context, port = rank_context(), free_port()
        pipes = [context.Pipe() for _ in range(size)]
        self._connections = [ours for ours, _ in pipes]
        self._processes = [
            context.Process(target=_serve, args=(rank, size, port, theirs)) for rank, (_, theirs) in enumerate(pipes)
        ]
        for process, (_, theirs) in zip(self._processes, pipes, strict=True):
            process.start()
            theirs.close()
        self.alive = True

    def run(self, function, arguments, timeout):
        self._signal(signal.SIGCONT)
        for connection in self._connections:
            connection.send((dict(os.environ), os.getcwd(), pickle.dumps((function, arguments))))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while waiting := [connection for connection in self._connections if connection not in results]:
                ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
                if not ready:
                    raise TimeoutError(f"{len(waiting)} ranks hung")
                for connection in ready:
                    error, results[connection] = pickle.loads(connection.recv_bytes())
                    if error:
                        raise RuntimeError(error)
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)
        return [results[connection] for connection in self._connections]

    def _signal(self, number):
        for process in self._processes:
            os.kill(process.pid, number)

    def close(self):
        self.alive = False
        for process in self._processes:
            process.kill()
            process.join()


class Pools:
    """`ranks(4, function, *arguments)` gives every rank's result. The function must leave its process as it was."""

    def __init__(self):
        self._by_size = {}

    def __call__(self, size, function, *arguments, timeout=300):
        if size not in self._by_size or not self._by_size[size].alive:
            self.close(above=_LARGEST_KEPT)
            self._by_size[size] = Pool(size)
        return self._by_size[size].run(function, arguments, timeout)

    def close(self, above=0):
        for size in [size for size in self._by_size if size > above]:
            self._by_size.pop(size).close()


def on_grids(*names, slow=(), timeout=300):
    """Runs a test on every rank of each grid, which it gets as `grid`: "2x2", "2x2 native", or "1x2 on 4" ranks.

    In "4x1/2", two rows split their tokens. The grids in `slow` are left out of the quick tests.
    """
    cases = [*names, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]

    def decorate(test):
        @functools.wraps(test)
        def run(ranks, grid, **arguments):
            ranks(_parse(grid)[0], _call, test.__module__, test.__name__, grid, arguments, timeout=timeout)

        signature = inspect.signature(test)
        fixture = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        run.__signature__ = signature.replace(parameters=[fixture, *signature.parameters.values()])
        return pytest.mark.parametrize("grid", cases)(run)

    return decorate


def pool_size(test):
    """Of a test that is marked `on_grids`. Others mostly take four ranks, or none."""
    name = getattr(test, "callspec", None) and test.callspec.params.get("grid")
    return _parse(name)[0] if name and hasattr(test.function, "__wrapped__") else 4


def _parse(name):
    rows, cols, split, size, native = re.fullmatch(r"(\d+)x(\d+)(?:/(\d+))?(?: on (\d+))?( native)?", name).groups()
    return int(size or int(rows) * int(cols)), int(rows), int(cols), "native" if native else "direct", int(split or 1)


@functools.cache
def _grid(name):
    from vit2d.models import Grid

    _, rows, cols, transport, split = _parse(name)
    return Grid(rows, cols, transport=transport, token_split=split)


def _call(module, name, grid, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(grid=_grid(grid), **arguments)


def _serve(rank, size, port, connection):
    collect_garbage_seldom()
    while True:
        environment, folder, job = connection.recv()
        os.environ.clear()
        os.environ.update(environment)
        join_job(rank, size, Host(), Host().address, port)
        os.chdir(folder)
        error = result = None
        try:
            function, arguments = pickle.loads(job)
            result = function(*arguments)
        except BaseException:
            error = f"rank {rank}: {traceback.format_exc()}"
        connection.send_bytes(pickle.dumps((error, result)))
