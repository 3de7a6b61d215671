"""Real launches: torchrun, launch.sh, signals, restarts, two nodes and an installed wheel."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from tests.support import faults
from tests.support.dense import write_scenes, write_volumes
from tests.support.network import can_make_namespaces, cluster
from tests.support.processes import children_of, on_ranks, wait_until
from tests.support.reference import assert_close_in_norm, gradients
from tests.support.runs import (
    BIN,
    ROOT,
    TINY,
    as_options,
    cli,
    finish,
    last_checkpoint,
    losses,
    metrics,
    prepared,
    start,
    train,
    write_cifar,
    write_idx,
    write_images,
)
from vit2d.engine.config import load_config, shipped_configs
from vit2d.engine.launch.failure import _message
from vit2d.engine.training import run_config
from vit2d.models import create_model, full_state_dict, load_model

pytestmark = pytest.mark.slow
LONG = "train.epochs=8 checkpoint.every_steps=4 train.eval_every_epochs=4"
TORCHRUN = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node")


def wait_for_step(process, output, step):
    deadline = time.monotonic() + 200
    while not (output / "metrics.jsonl").exists() or (output / "metrics.jsonl").read_text().count("\n") < step:
        assert process.poll() is None, finish(process, 1)
        assert time.monotonic() < deadline, finish(process, 1)
        time.sleep(0.02)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return losses(train(tmp_path_factory.mktemp("whole"), LONG).folder)


@pytest.mark.core
def test_torchrun_restarts_after_a_kill_and_saves_on_sigterm(tmp_path, uninterrupted):
    options = ["--config", "quickstart.yaml", *as_options(f"{TINY} {LONG} data.workers=1 output={tmp_path}")]
    job = start(*TORCHRUN, 2, "--max-restarts", 1, "train.py", *options)
    wait_for_step(job, tmp_path, 10)
    os.kill(children_of(job.pid)[1], signal.SIGKILL)
    wait_for_step(job, tmp_path, 25)
    job.terminate()
    _, output = finish(job, timeout=30)
    step = last_checkpoint(tmp_path)[1].progress.step
    assert "Resumed after step" in output
    assert f"Saved and stopped at step {step}" in output
    assert step >= 25
    train(tmp_path, LONG)
    assert losses(tmp_path) == pytest.approx(uninterrupted, rel=1e-4)


def test_faults_of_every_kind_on_changing_grids(tmp_path):
    result = faults.survive(tmp_path, faults=len(faults.KINDS), seed=0)
    assert result["each step logged once"]
    assert result["same samples in every step"]
    assert not result["orphans"]
    assert result["largest loss difference"] < 1e-4


def wait_for_a_silent_peer(output):
    network = prepared(output, "parallel.grid=1x2 parallel.timeout=3").task_model
    if network.grid.rank == 1:
        time.sleep(60)
    try:
        network.model(torch.zeros(1, 3, 8, 8))
    except RuntimeError as error:
        raise SystemExit(_message(error)) from None


def test_a_silent_peer_ends_the_job(tmp_path):
    with pytest.raises(RuntimeError, match="SystemExit: error: lost contact with another rank"):
        on_ranks(2, wait_for_a_silent_peer, tmp_path, timeout=50)


def test_an_error_on_one_rank_is_one_message(tmp_path):
    root = write_images(tmp_path / "data", {"a": 4, "b": 4})
    (root / "b/0.png").write_bytes(b"")  # unshuffled, the fifth sample goes to rank 2
    settings = (
        f"{TINY} data.source=folder data.root={root} data.val_fraction=0 train.shuffle=false output={tmp_path}/run"
    )
    status, output = finish(start("./launch.sh", *as_options(settings)))
    assert status != 0
    assert output.count("error:") == 1
    assert "b/0.png is empty" in output
    assert "Traceback" not in output
    assert "2x2 on cpu" in output


@pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")
def test_two_nodes_lose_one_and_resume(tmp_path, uninterrupted):
    with cluster(2) as hosts:

        def node(host):
            meeting = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"{hosts[0].address}:29400"]
            meeting += ["--rdzv-conf", f"is_host={int(host is hosts[0])},keep_alive_interval=1,last_call_timeout=1"]
            command = [
                "./launch.sh",
                "--nproc",
                1,
                *meeting,
                "--local-addr",
                host.address,
                "--max-restarts",
                3,
                "train.py",
            ]
            command += ["--config", "quickstart.yaml", *as_options(f"{TINY} {LONG} output={tmp_path}")]
            return start("ip", "netns", "exec", host.namespace, *command, GLOO_SOCKET_IFNAME=host.interface)

        nodes = [node(host) for host in hosts]
        try:
            wait_for_step(nodes[0], tmp_path, 10)
            for pid in (*children_of(nodes[1].pid), nodes[1].pid):
                os.kill(pid, signal.SIGKILL)
            nodes.append(node(hosts[1]))
            results = [finish(nodes[0], 200), finish(nodes[2], 60)]
        finally:
            for process in nodes:
                process.terminate()
    assert [status for status, _ in results] == [0, 0], results
    assert "Resumed after step" in results[0][1] + results[1][1]
    assert losses(tmp_path) == pytest.approx(uninterrupted, rel=1e-4)


@pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")
@pytest.mark.parametrize("rendezvous", ["c10d", "static"])
def test_plain_torchrun_on_two_nodes_restarts_after_a_kill(tmp_path, uninterrupted, rendezvous):
    with cluster(2) as hosts:

        def node(number, host):
            meeting = ["--node-rank", number, "--master-addr", hosts[0].address]
            if rendezvous == "c10d":
                meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", hosts[0].address, "--local-addr", host.address]
                meeting += ["--rdzv-conf", f"is_host={int(number == 0)},last_call_timeout=1"]
            command = ["torchrun", "--nnodes", 2, *meeting, "--max-restarts", 2, "train.py"]
            command += ["--config", "quickstart.yaml", *as_options(f"{TINY} {LONG} output={tmp_path}")]
            return start("ip", "netns", "exec", host.namespace, *command, GLOO_SOCKET_IFNAME=host.interface)

        nodes = [node(*place) for place in enumerate(hosts)]
        try:
            wait_for_step(nodes[0], tmp_path, 10)
            os.kill(children_of(nodes[1].pid)[0], signal.SIGKILL)
            results = [finish(process, 200) for process in nodes]
        finally:
            for process in nodes:
                process.terminate()
    assert [status for status, _ in results] == [0, 0], results
    assert "Restarting: the last attempt" in (tmp_path / "train.log").read_text()
    assert losses(tmp_path) == pytest.approx(uninterrupted, rel=1e-4)


def test_ctrl_c_while_torch_is_imported_prints_no_traceback(tmp_path):
    # A suite that a script runs in the background inherits an ignored SIGINT.
    python = ("env", "--default-signal=INT", sys.executable)
    job = start(*python, "train.py", "--config", "quickstart.yaml", "--set", f"output={tmp_path}")
    wait_until(lambda: "libtorch" in Path(f"/proc/{job.pid}/maps").read_text(), pause=0.01)
    job.send_signal(signal.SIGINT)
    assert finish(job) == (130, "")


def test_the_wheel_works_outside_the_checkout(tmp_path):
    shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info", "docs")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path / "source"],
        check=True,
        capture_output=True,
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    # The new environment borrows the dependencies. A path in a .pth file does not bring the editable install along.
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    install = ["pip", "--python", tmp_path / "env/bin/python", "install", "--no-deps", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", *install, *(tmp_path / "source/dist").iterdir()], check=True, capture_output=True
    )
    assert {path.name for path in packages.iterdir() if "dist-info" not in path.name} == {"vit2d"}
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--config", "quickstart.yaml", "--set", "train.max_steps=2"]
    status, output = finish(start(tmp_path / "env/bin/vit2d", "train", "--nproc", 2, *options, cwd=tmp_path))
    assert status == 0, output
    assert "2x1 on cpu" in output
    stray = [
        line for line in output.splitlines() if not re.match(r"[a-z]+  |step |validation |Finished|Best", line.strip())
    ]
    assert not stray
    assert metrics(next((tmp_path / "runs").iterdir()))[-1]["val_samples"] == 359
    status, output = finish(start(tmp_path / "env/bin/python", "-m", "vit2d.engine", "--version", cwd=tmp_path))
    assert (status, output) == (0, f"vit2d {version('vit2d')}\n")
    torchrun = (tmp_path / "env/bin/python", "-m", "torch.distributed.run", *TORCHRUN[1:], 2)
    command = ("--no-python", tmp_path / "env/bin/vit2d", "train", *options, "--set", "train.epoch=1")
    status, output = finish(start(*torchrun, *command, cwd=tmp_path))
    assert status != 0
    assert output.count("unknown key 'train.epoch'") == 1, "under plain torchrun too, a bad config is one message"
    assert "InputError" not in output


@pytest.fixture
def small_world(tmp_path, monkeypatch):
    """A working folder with small stand-ins for the data and the pretrained model that the recipes name."""
    import transformers

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DATA", raising=False)
    for root in ("data/imagenet", "data/images", "pets"):
        write_images(tmp_path / root, {"train/a": 4, "train/b": 4, "val/a": 2}, size=(40, 40))
    settings = transformers.Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=3)
    transformers.Dinov2Model(settings).save_pretrained(tmp_path / "facebook/dinov2-small")
    shutil.copy(tmp_path / "pets/val/a/0.png", tmp_path / "photo.jpg")
    write_scenes(tmp_path / "data/scenes")
    write_idx(tmp_path / "cache/FashionMNIST/raw", compress=False)
    return (
        "model.embed_dim=12 model.num_heads=3 model.depth=1 train.batch_size=4 train.max_steps=1 data.max_val_samples=4"
    )


@pytest.mark.filterwarnings("ignore:validation gave no finite val_r2")  # its few samples have one value
def test_every_shipped_config_takes_a_step(small_world, tmp_path, monkeypatch):
    stand_ins = {"cifar10": f"data.root={write_cifar(tmp_path)}", "fashion_mnist": f"data.root={tmp_path}/idx"}
    stand_ins["fashion_mosaics"] = stand_ins["fashion_mnist"]
    write_idx(tmp_path / "idx", compress=False)
    write_scenes(tmp_path / "data/depth", numbers=True)
    write_volumes(tmp_path / "data/volumes")
    for name in sorted(set(shipped_configs()) - {"image_text.py"}):  # which tasks/test_examples.py runs
        settings = f"{small_world} {stand_ins.get(load_config(name).data.source, '')}"
        if name == "pixel_regression.yaml":  # DPT reads four blocks
            settings += " model.depth=4 model.strict=false"
        result = run_config(load_config(name, [*settings.split(), "train.log_every=1"]))
        (record,) = (record for record in metrics(result.folder) if record["step"])
        assert 0 < record["grad_norm"] < math.inf, name
        assert 0 < result.scores["val_effective_rank" if "dino" in name else "val_loss"] < math.inf, name
    assert "$DATA is not set" in load_config("vit_base_2d.py").notice
    monkeypatch.setenv("DATA", "pets")
    assert (load_config("vit_base_2d.py").data.root, load_config("vit_base_2d.py").augment.mixup) == ("pets", 0.8)


def test_the_readmes_commands(small_world, capsys):
    """In one process and on a tiny model. The tests above cover the launchers."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    ran = 0
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        line = re.sub(r"^torchrun --nproc-per-node \d+ train.py", "vit2d train", line)
        program, *words = shlex.split(line, comments=True)
        if program != "vit2d":
            assert program in ("./launch.sh", "source", "pip") or (BIN / program).exists(), line
            continue
        if words[0] != "plan" and "--nproc" in words:
            del words[words.index("--nproc") : words.index("--nproc") + 2]
        status, _, errors = cli(capsys, *words, *as_options(small_world if words[0] in ("train", "verify") else ""))
        assert status == 0, (line, errors)
        ran += 1
    assert ran >= 6
    photo = torch.randn(1, 3, 224, 224)
    expected = load_model("runs/pets")[0].eval()(photo)
    torch.testing.assert_close(timm.create_model("local-dir:pets-timm", pretrained=True).eval()(photo), expected)
    assert len(np.load("features.npz")["features"]) == 2


def test_the_readmes_program(tmp_path):
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    images, labels, found, weights = on_ranks(4, run_program, tmp_path / "example.py")[0]
    reference = timm.create_model("vit_tiny_patch16_224", num_classes=10)
    reference.load_state_dict(full_state_dict(create_model("vit_tiny_2d_patch16_224", num_classes=10)))
    F.cross_entropy(reference(images), labels).backward()
    assert_close_in_norm(found, {name: parameter.grad for name, parameter in reference.named_parameters()}, 1e-3)
    assert not torch.equal(weights["head.weight"], reference.head.weight)


def run_program(path):
    import runpy

    variables = runpy.run_path(str(path))
    model, grid = variables["model"], variables["grid"]
    found = gradients(model)
    return (variables["images"], variables["labels"], found, variables["weights"]) if grid.rank == 0 else None
