"""Jobs under real SLURM daemons."""

import re
import sys

import pytest

from tests.support.processes import wait_until
from tests.support.runs import TINY, as_options, losses, status_of, train
from tests.support.slurm import has_slurm, two_nodes

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_slurm(), reason="needs root, iproute2 and SLURM")]
LONG = "train.epochs=16 train.eval_every_epochs=8"


@pytest.fixture(scope="module")
def slurm():
    with two_nodes() as daemons:
        yield daemons


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return losses(train(tmp_path_factory.mktemp("whole"), LONG).folder)


def training(run, settings=LONG):
    return ["train.py", "--config", "quickstart.yaml", *as_options(f"{TINY} {settings} output={run}")]


def wait_for_steps(slurm, job, run, count, output):
    def has_them():
        assert slurm.job(job)["JobState"] in ("PENDING", "RUNNING", "COMPLETING"), output.read_text()
        return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") >= count

    wait_until(has_them)


def test_two_nodes_are_signalled_in_both_ways_requeued_and_finish(slurm, tmp_path, uninterrupted):
    run, output, stopped_at = tmp_path / "run", tmp_path / "slurm.out", 0
    job = slurm.submit("--nodes", 2, "--output", output, "./launch.sh", "--nproc", 1, *training(run))
    for restarts, how in enumerate((["--signal=TERM"], ["--signal=TERM", "--batch"]), start=1):
        wait_for_steps(slurm, job, run, stopped_at + 3, output)
        slurm.run("scancel", *how, job)
        wait_until(lambda restarts=restarts: slurm.job(job)["Restarts"] == str(restarts), 60)
        wait_until(lambda: slurm.job(job)["JobState"] == "PENDING", 60)
        assert status_of(run)["status"] == "stopped"
        assert status_of(run)["step"] > stopped_at
        stopped_at = status_of(run)["step"]
        slurm.start_again(job)
    wait_until(lambda: slurm.job(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"))
    assert (slurm.job(job)["JobState"], status_of(run)["status"]) == ("COMPLETED", "finished"), output.read_text()
    assert output.read_text().count("Restarting: the last attempt") == 2
    assert "2x1 on cpu" in output.read_text()
    assert losses(run) == pytest.approx(uninterrupted, rel=1e-4)


def test_one_node_saves_on_the_warning_and_a_cancelled_job_stays_cancelled(slurm, tmp_path):
    run, output = tmp_path / "run", tmp_path / "slurm.out"
    job = slurm.submit("--output", output, "./launch.sh", "--nproc", 1, *training(run, "train.epochs=10000"))
    wait_for_steps(slurm, job, run, 3, output)
    slurm.run("scancel", "--signal=USR1", job)
    wait_until(lambda: slurm.job(job)["JobState"] == "PENDING", 60)
    first = status_of(run)
    assert (first["status"], first["cause"]) == ("stopped", "SIGUSR1")
    slurm.start_again(job)
    wait_for_steps(slurm, job, run, first["step"] + 3, output)
    slurm.run("scancel", job)
    wait_until(lambda: not slurm.run("squeue", "--noheader"), 60)
    assert slurm.job(job)["JobState"] == "CANCELLED"
    assert status_of(run)["status"] == "stopped", output.read_text()
    assert status_of(run)["step"] > first["step"], output.read_text()


def test_the_tasks_of_a_plain_srun_are_one_job(slurm, tmp_path, uninterrupted):
    command = training(tmp_path, f"{LONG} train.max_steps=4")
    output = slurm.run("srun", "--nodes", 2, "--ntasks", 3, sys.executable, *command)
    assert output.count("3x1 on cpu") == 1
    assert losses(tmp_path) == pytest.approx(uninterrupted[:4], rel=1e-4)


def test_launch_sh_gets_all_of_the_jobs_gpus_when_they_were_asked_for_by_the_task(slurm, tmp_path):
    """A stand-in for Python tells what the launcher would see."""
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -c ] || echo "GPUs $CUDA_VISIBLE_DEVICES"\n')
    python.chmod(0o755)
    asked = ["--nodes", 2, "--ntasks-per-node", 2, "--gpus-per-task", 1]
    slurm.submit("--wait", *asked, f"--export=ALL,PYTHON={python}", "--output", tmp_path / "out", "./launch.sh")
    assert re.findall("GPUs .*", (tmp_path / "out").read_text()) == ["GPUs 0,1"] * 2
