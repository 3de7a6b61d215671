"""Runs functions on a simulated GPU, each in a process of its own, without importing torch again for each."""

import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from unittest.mock import patch

from ..processes import on_ranks
from .build import preload_environment
from .settings import Settings


class Simulator:
    """`simulator(function, *arguments, **settings)` gives the function's result, and raises if streams raced.

    A library can be preloaded only as a process starts. So one such process stays, and has a fork server of its own.
    """

    def __init__(self):
        self._preload = preload_environment()
        self._server = ProcessPoolExecutor(1, get_context("spawn"))
        with patch.dict(os.environ, self._preload):
            self._server.submit(os.getpid).result()

    def __call__(self, function, *arguments, timeout=300, **settings):
        job = pickle.dumps((function, arguments))  # so that the server need not import its module
        environment = os.environ | self._preload
        running = self._server.submit(_fork, job, Settings(**settings), environment, os.getcwd(), timeout)
        return pickle.loads(running.result())

    def close(self):
        self._server.shutdown()


def _fork(job, settings, environment, folder, timeout):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # the tests' own imports would use CUDA before the fork
    return on_ranks(settings.world if settings.real_hosts else 1, _run, job, settings, timeout=timeout)[0]


def _run(job, settings):
    from .simulation import simulated_gpu

    function, arguments = pickle.loads(job)
    if settings.real_hosts:
        settings = replace(settings, rank=int(os.environ["RANK"]))
    with simulated_gpu(settings) as device:
        result = function(*arguments)
    assert not device.races, "\n".join(["streams raced:", *device.races])
    return pickle.dumps(result)
