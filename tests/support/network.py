"""A CPU scale model of a cluster: network namespaces on one bridge, with shaped links. Needs root and iproute2."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .processes import Host


def can_make_namespaces() -> bool:
    if not shutil.which("ip") or not shutil.which("tc"):
        return False
    try:
        with cluster(1, megabits=1):
            return True
    except subprocess.CalledProcessError:
        return False


@contextmanager
def cluster(size: int, megabits: int | None = None) -> Iterator[list[Host]]:
    """Hosts that reach each other and nothing else. The bridge has a namespace of its own."""
    switch = f"vit2d-{os.getpid()}"
    hosts = [Host(f"{switch}-{index}", "eth0", f"10.77.0.{index + 1}") for index in range(size)]
    with ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        for index, host in enumerate(hosts):
            _run(f"ip -n {switch} link add port{index} type veth peer name eth0 netns {host.namespace}")
            _run(f"ip -n {switch} link set port{index} master bridge0 up")
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev eth0")
            _run(f"ip -n {host.namespace} link set eth0 up")
            _run(f"ip -n {host.namespace} link set lo up")
            if megabits:
                _run(f"tc -n {host.namespace} qdisc add dev eth0 root tbf rate {megabits}mbit burst 256kb limit 16mb")
        yield hosts


def bytes_sent(interface: str) -> int:
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    raise OSError(f"there is no interface {interface}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)
