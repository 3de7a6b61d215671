"""Real SLURM daemons for two nodes, each in a network namespace of its own."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .network import can_make_namespaces, cluster
from .processes import wait_until
from .runs import BIN, ROOT

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({first})
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname=localhost NodeAddr={first} Port=26818 CPUs=2 Gres=gpu:2
NodeName=n2 NodeHostname=localhost NodeAddr={second} Port=26819 CPUs=2 Gres=gpu:2
PartitionName=p Nodes=n1,n2 Default=YES State=UP
"""


def has_slurm():
    return all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "nsenter"))) and can_make_namespaces()


class Slurm:
    def __init__(self, host, folder):
        self._host = host
        self.environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "GLOO_SOCKET_IFNAME": host.interface}
        self.environment["PATH"] = f"{BIN}:{os.environ['PATH']}"

    def run(self, *command, check=True):
        command = _within(self._host, command)
        done = subprocess.run(command, env=self.environment, cwd=ROOT, capture_output=True, text=True, timeout=300)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", *arguments).strip()

    def start_again(self, number):
        """Without SLURM's usual two minutes. A job that starts within the second in which it ended fails to launch."""
        time.sleep(2)
        self.run("scontrol", "update", f"JobId={number}", "StartTime=now")

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))


@contextmanager
def two_nodes():
    with cluster(2) as hosts, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        slurm = Slurm(hosts[0], folder)

        def daemon(host, *command):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(_within(host, command), env=slurm.environment, **quiet)
            stack.callback(process.wait)
            stack.callback(process.kill)

        places = {"host": socket.gethostname().split(".")[0], "first": hosts[0].address, "second": hosts[1].address}
        Path(folder, "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, **places))
        Path(folder, "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")  # stand-ins
        slurm.run("mungekey", "--create", "--keyfile", f"{folder}/munge.key")
        files = {"socket": "munge.sock", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "seed"}
        daemon(
            hosts[0], "munged", "--foreground", "--force", *(f"--{key}={folder}/{name}" for key, name in files.items())
        )
        wait_until(Path(folder, "munge.sock").exists, 20)
        daemon(hosts[0], "slurmctld", "-D", "-c")
        for name, host in zip(("n1", "n2"), hosts, strict=True):
            daemon(host, "slurmd", "-D", "-N", name)
        wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%t %D", check=False).strip() == "idle 2", 60)
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--user", "root")
            wait_until(lambda: not slurm.run("squeue", "--noheader"), 60)


def _within(host, command):
    return ["nsenter", f"--net=/run/netns/{host.namespace}", *map(str, command)]
