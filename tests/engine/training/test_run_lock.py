"""The run folder's lock, when its holder is on another host."""

import os
import signal
import socket
from contextlib import contextmanager

import pytest

from tests.support.processes import rank_context, wait_until
from vit2d.engine.training import run_lock
from vit2d.engine.training.run_lock import RunLock
from vit2d.models import InputError

BEAT = 0.05


def hold_as_another_host(folder):
    socket.gethostname = lambda: "other-node"
    run_lock._HEARTBEAT_SECONDS = BEAT
    RunLock(folder).sign()
    (folder / "held").touch()
    signal.pause()


@contextmanager
def held_by_another_host(folder):
    holder = rank_context().Process(target=hold_as_another_host, args=(folder,))
    holder.start()
    try:
        wait_until((folder / "held").exists)
        yield holder
    finally:
        holder.kill()


def test_a_live_holder_keeps_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "_HEARTBEAT_SECONDS", 10 * BEAT)
    with held_by_another_host(tmp_path), pytest.raises(InputError, match=r"process \d+ on other-node\. Stop it"):
        RunLock(tmp_path)


def test_a_silent_holder_loses_the_lock_and_stops_if_it_wakes(tmp_path, monkeypatch):
    """A stopped process keeps its lock and writes nothing, as a dead node does on NFS."""
    monkeypatch.setattr(run_lock, "_HEARTBEAT_SECONDS", BEAT)
    with held_by_another_host(tmp_path) as holder:
        os.kill(holder.pid, signal.SIGSTOP)
        lock = RunLock(tmp_path)
        lock.sign()
        os.kill(holder.pid, signal.SIGCONT)
        holder.join(30)
        lock.close()
    assert holder.exitcode == 1
    assert f"process {os.getpid()} on" in (tmp_path / ".lock").read_text()
