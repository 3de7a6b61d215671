"""The script that calls wandb or MLflow, in a process of its own. It imports neither vit2d nor torch.

It takes the tracker's name, a socket's descriptor, and how many seconds it may outlive that socket. It reads calls to
the client there, a line of JSON each, and answers each with its result or its error.
"""

import json
import os
import queue
import re
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

Steps = list[tuple[int, dict[str, float]]]


class WandbClient:
    def __init__(self) -> None:
        self._run: Any = None

    def start(self, run_id: str | None, name: str, config: dict[str, Any], folder: str) -> str | None:
        """Continues the run `run_id`, or begins one. Returns its id, or None if nothing is being recorded."""
        os.environ.setdefault("WANDB_PROJECT", "vit2d")
        os.environ.setdefault("WANDB_NAME", name)
        os.environ.setdefault("WANDB_DIR", folder)
        import wandb

        self._run = wandb.init(id=run_id, resume="allow", settings=wandb.Settings(console="off"))
        self._run.config.update(config, allow_val_change=True)
        # wandb drops what is logged below its own step counter, as it would be after a resume.
        self._run.define_metric("*", step_metric="step")
        return None if self._run.disabled else self._run.id

    def log(self, steps: Steps) -> None:
        for step, scalars in steps:
            self._run.log({"step": step, **scalars})

    def finish(self, status: str) -> None:
        if self._run is not None:
            self._run.finish(exit_code=0 if status in ("finished", "stopped") else 1)


class MlflowClient:
    def __init__(self) -> None:
        self._client: Any = None
        self._run: Any = None

    def start(self, run_id: str | None, name: str, config: dict[str, Any], folder: str) -> str:
        """Continues the run `run_id` if the store has it, or begins one. Returns its id."""
        import mlflow

        self._client = mlflow.MlflowClient()
        if self._run is None:  # a retry finds it started
            # Unlike the client, start_run follows MLFLOW_EXPERIMENT_NAME, MLFLOW_RUN_ID and the like.
            if run_id is not None and self._has_run(run_id):
                self._run = mlflow.start_run(run_id)
            else:
                self._run = mlflow.start_run(run_name=name)
        self._log_config(config)
        return self._run.info.run_id

    def log(self, steps: Steps) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(re.sub(r"[^\w./ -]", "_", tag), value, now, step)  # MLflow refuses other characters
            for step, scalars in steps
            for tag, value in scalars.items()
        ]
        self._client.log_batch(self._run.info.run_id, metrics=metrics, synchronous=True)

    def finish(self, status: str) -> None:
        import mlflow

        mlflow.end_run({"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))

    def _has_run(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def _log_config(self, config: dict[str, Any]) -> None:
        """Logs each setting as a parameter. Those cannot change, so a later value becomes a tag of the same name."""
        from mlflow.entities import Param, RunTag

        stored = self._run.data
        first_values = stored.params
        latest_values = stored.params | stored.tags
        settings = _flattened(config)
        params = [Param(key, value) for key, value in settings.items() if key not in first_values]
        tags = [RunTag(key, value) for key, value in settings.items() if latest_values.get(key, value) != value]
        self._client.log_batch(self._run.info.run_id, params=params, tags=tags, synchronous=True)


def _flattened(config: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each setting by its dotted key, as `--set` names it."""
    settings: dict[str, str] = {}
    for section, content in config.items():
        if isinstance(content, dict):
            settings |= {f"{section}.{key}": str(value) for key, value in content.items()}
        else:
            settings[section] = str(content)
    return settings


def _read_calls(calls: queue.SimpleQueue[dict[str, Any]], trainer: socket.socket, grace_seconds: float) -> None:
    """Queues the trainer's calls. Once its socket closes, ends the process in `grace_seconds`, also if hung."""
    with suppress(OSError), trainer.makefile("rb") as lines:
        for line in lines:
            if line.endswith(b"\n"):
                calls.put(json.loads(line))
    calls.put({"method": "finish", "arguments": {"status": "killed"}})
    time.sleep(grace_seconds)
    os._exit(1)


def main(name: str, trainer: socket.socket, grace_seconds: float) -> None:
    # SLURM signals every process of a job. The trainer then saves, and still has steps to send.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    client = {"wandb": WandbClient, "mlflow": MlflowClient}[name]()
    calls: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_calls, args=(calls, trainer, grace_seconds), daemon=True).start()
    while True:
        call = calls.get()
        try:
            reply = {"result": getattr(client, call["method"])(**call["arguments"])}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"[:300]}
        with suppress(OSError):
            trainer.sendall(f"{json.dumps(reply)}\n".encode())
        if call["method"] == "finish":
            return


if __name__ == "__main__":
    main(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), float(sys.argv[3]))
