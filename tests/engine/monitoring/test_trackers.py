"""Trackers: the real libraries, offline, and a stand-in for wandb that misbehaves."""

import json
import os
import signal
import socket
import struct
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.processes import is_alive, wait_until
from tests.support.runs import status_of, train
from vit2d.engine.monitoring import Monitor, trackers
from vit2d.models import InputError

STAND_IN = """
import json, os, time
from pathlib import Path
from unittest.mock import Mock

HERE = Path(__file__).parent
Settings = Mock()


def obey():
    (HERE / "process.json").write_text(json.dumps({"pid": os.getpid(), "environment": dict(os.environ)}))
    print("chatter")
    if (HERE / "prompts").exists():
        input("key: ")
    if (HERE / "dies").exists():
        os._exit(1)
    while (HERE / "hangs").exists():
        time.sleep(0.01)


def log(values):
    obey()
    with (HERE / "steps").open("a") as file:
        print(values["step"], file=file)


def init(id, **_):
    obey()
    return Mock(id=id or str(os.getpid()), disabled=(HERE / "disabled").exists(), log=log)
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",  # a new database takes seconds
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "no_proxy": "127.0.0.1",
    }
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(trackers, "_SECONDS_BETWEEN_CALLS", 0.01)
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 200)  # for a busy machine


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """The folder of the false wandb. A file in it, such as `hangs`, says how that behaves."""
    folder = tmp_path / "stand-in"
    folder.mkdir()
    (folder / "wandb.py").write_text(STAND_IN)
    (folder / "steps").touch()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


def steps_sent(stand_in):
    return [int(step) for step in (stand_in / "steps").read_text().split()]


def process_of(stand_in):
    return json.loads((stand_in / "process.json").read_text())


def monitor_after(folder, step, names=("wandb",), settings="train: {epochs: 1}"):
    return Monitor(folder, True, step, 9, settings, "val_top1", None, names)


def record(step, loss=1.0):
    return {"step": step, "epoch": 1, "loss": loss, "loss_dino": loss, "lr": 0.1, "images_per_second": 5.0}


def attempt(folder, after, until, **options):
    monitor = monitor_after(folder, after, **options)
    for step in range(after + 1, until + 1):
        monitor.log(record(step))
    monitor.close()


def warnings_in(caplog):
    return [entry.getMessage() for entry in caplog.records if entry.name == "vit2d" and entry.levelname == "WARNING"]


def wandb_records(path):
    """wandb has no reader in Python. Its file is a LevelDB log: blocks of 32 KiB, with records in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    position = 7
    pieces = b""
    while position < len(content):
        if (rest := -position % 2**15) < 7:
            position += rest
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + 7 :][:length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def values_of(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_both_libraries_store_what_tensorboard_does_in_one_run_across_a_resume(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_PROJECT", "birds")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "birds")
    run = tmp_path / "run"
    run.mkdir()
    for epochs, after in ((1, 0), (2, 1)):
        monitor = monitor_after(run, after, ["wandb", "mlflow"], f"train: {{epochs: {epochs}}}")
        monitor.log(record(after + 1, loss=epochs))
        monitor.log(record(after + 2, loss=epochs) | {"val_top1": 50.0, "val_samples": 4})
        (run / "status.json").write_text(json.dumps({"status": "finished" if after else "failed"}))
        monitor.close()
    assert not warnings_in(caplog)
    tags = set(EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"])
    assert "train/loss_dino" in tags
    losses = [(1, 1), (2, 1), (2, 2), (3, 2)]

    records = [one for path in sorted(run.glob("trackers/wandb/offline-*/*.wandb")) for one in wandb_records(path)]
    runs = {(one.run.run_id, one.run.project, one.run.display_name) for one in records if one.HasField("run")}
    assert runs == {(json.loads((run / "trackers/wandb.json").read_text())["run_id"], "birds", "run")}
    rows = [values_of(one.history.item) for one in records if one.HasField("history")]
    assert [(row["step"], row["train/loss"]) for row in rows] == losses
    assert {key for key in rows[-1] if "/" in key} == tags
    assert {one.metric.step_metric for one in records if one.metric.glob_name == "*"} == {"step"}
    assert values_of(item for one in records for item in one.config.update)["train"] == {"epochs": 2}
    assert [one.exit.exit_code for one in records if one.HasField("exit")] == [1, 0]

    from mlflow import MlflowClient

    client = MlflowClient()
    (stored,) = client.search_runs([client.get_experiment_by_name("birds").experiment_id])
    history = client.get_metric_history(stored.info.run_id, "train/loss")
    assert sorted((metric.step, metric.value) for metric in history) == losses
    assert set(stored.data.metrics) == tags
    assert stored.data.params == {"train.epochs": "1"}
    assert stored.data.tags["train.epochs"] == "2"
    assert stored.info.status == "FINISHED"


def test_a_tracker_that_is_added_on_a_resume_gets_the_earlier_steps(tmp_path, stand_in, monkeypatch, capfd):
    monkeypatch.setattr(trackers, "_RECORDS_PER_CALL", 2)
    train(tmp_path / "run", "train.max_steps=4")
    train(tmp_path / "run", "train.max_steps=5 train.trackers=wandb")
    assert steps_sent(stand_in) == [1, 2, 3, 4, 5]
    assert "chatter" not in "".join(capfd.readouterr())


def test_a_missing_package_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    for spec in (None, ModuleSpec("wandb", None, is_package=True)):
        monkeypatch.setattr(trackers, "find_spec", lambda _, spec=spec: spec)
        with pytest.raises(InputError, match=r"pip install 'vit2d\[wandb\]'"):
            train(tmp_path / "run", "train.trackers=wandb")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("fault", ["prompts", "dies", "hangs"])
def test_a_bad_tracker_costs_one_warning_and_gets_its_steps_at_the_next_start(tmp_path, stand_in, monkeypatch, fault):
    run = tmp_path / "run"
    (stand_in / fault).touch()
    with monkeypatch.context() as patch:
        patch.setattr(trackers, "_SECONDS_TO_FINISH", 0.1 if fault == "hangs" else 200)
        patch.setattr(trackers, "_SECONDS_TO_FIRST_RETRY", 0.001)
        train(run, "train.max_steps=2 train.trackers=wandb")
    assert status_of(run)["status"] == "finished"
    assert (run / "train.log").read_text().count("WARNING wandb") == 1
    (stand_in / fault).unlink()
    attempt(run, 2, 2)
    assert steps_sent(stand_in) == [1, 2]


@pytest.mark.parametrize("fault", ["prompts", "hangs"])
def test_a_tracker_catches_up_after_an_outage(tmp_path, stand_in, monkeypatch, caplog, fault):
    monkeypatch.setattr(trackers, "_SECONDS_TO_FIRST_RETRY", 0.01)
    monitor = monitor_after(tmp_path, 0)
    monitor.log(record(1))
    wait_until(lambda: steps_sent(stand_in), 30, 0.01)
    (stand_in / fault).touch()
    monkeypatch.setattr(trackers, "_SECONDS_UNTIL_SILENT", 0 if fault == "hangs" else 200)
    steps = [1]

    def log_and_see_warning():
        steps.append(len(steps) + 1)
        monitor.log(record(steps[-1]))
        return warnings_in(caplog)

    wait_until(log_and_see_warning, 30, 0.01)
    (stand_in / fault).unlink()
    wait_until(lambda: steps_sent(stand_in) == steps, 30, 0.01)
    monitor.close()
    assert len(warnings_in(caplog)) == 1


def test_a_tracker_outlives_a_signal_to_the_job_but_not_the_run(tmp_path, stand_in):
    monitor = monitor_after(tmp_path, 0)
    monitor.log(record(1))
    wait_until(lambda: steps_sent(stand_in), 30, 0.01)
    pid = process_of(stand_in)["pid"]
    assert os.getsid(pid) != os.getsid(0)
    os.kill(pid, signal.SIGUSR1)
    monitor.log(record(2))
    monitor.close()
    assert steps_sent(stand_in) == [1, 2]
    wait_until(lambda: not is_alive(pid), 30, 0.01)


def test_the_users_own_run_is_left_alone(tmp_path, stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=object()))
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    monkeypatch.setenv("WANDB_SERVICE", "theirs")
    attempt(tmp_path, 0, 1)
    assert "theirs" not in process_of(stand_in)["environment"].values()


def test_a_damaged_line_does_not_hold_back_the_later_ones(tmp_path, stand_in):
    (tmp_path / "metrics.jsonl").write_text(f"{json.dumps(record(1))}\n\0\0\n{json.dumps(record(3))}\n")
    attempt(tmp_path, 3, 4)
    assert steps_sent(stand_in) == [1, 3, 4]


def test_steps_of_a_disabled_tracker_do_not_count_as_sent(tmp_path, stand_in):
    attempt(tmp_path, 0, 1)
    before = (tmp_path / "trackers/wandb.json").read_text()
    (stand_in / "disabled").touch()
    attempt(tmp_path, 1, 2)
    assert (tmp_path / "trackers/wandb.json").read_text() == before


def test_a_silent_server_keeps_neither_the_run_nor_the_trackers_process(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.1)
    monkeypatch.setattr(trackers, "_SECONDS_AS_AN_ORPHAN", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(100)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        monitor = monitor_after(tmp_path, 0, ["mlflow"])
        with server.accept()[0] as connection:
            monitor.log(record(1))
            monitor.close()
            assert len(warnings_in(caplog)) == 1
            connection.settimeout(100)  # less than MLflow's own limit
            while connection.recv(4096):
                pass
