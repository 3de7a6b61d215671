"""One run that meets fault after fault, and changes its layout each time."""

import errno
import multiprocessing
import os
import random
import resource
import signal
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from vit2d.engine.config import load_config
from vit2d.engine.launch.signals import STOP_SIGNALS
from vit2d.engine.monitoring.appending import AppendedFile
from vit2d.engine.monitoring.messages import RunLog
from vit2d.engine.training.setup import opened_run, prepare
from vit2d.engine.training.trainer import Trainer
from vit2d.models import InputError
from vit2d.models.checkpoint import checkpoint_folders

from .processes import on_ranks, wait_until
from .runs import ROOT, as_options, finish, metrics, start, status_of, write_images

LAYOUTS = [
    (4, "parallel.grid=2x2"),
    (1, "parallel.grid=1x1"),
    (3, "parallel.grid=3x1 parallel.token_split=3"),
    (3, "parallel.grid=1x3"),
    (4, "parallel.grid=1x2"),
    (2, "parallel.grid=2x1"),
    (4, "parallel.grid=2x2 parallel.token_split=2"),
]
KINDS = ["signal", "rank", "rank while saving", "flipped bit", "worker", "full disk", "read error", "data", "launcher"]
RECIPE = (
    "model.embed_dim=24 model.num_heads=3 model.depth=2 model.drop_path_rate=0.2 data.source=folder "
    "data.skip_damaged=true augment.crop=padded augment.padding=1 augment.mixup=0.4 train.batch_size=16 "
    "train.ema_decay=0.99 train.log_every=1 optimizer.eps=1e-5 checkpoint.every_steps=3"
)


@dataclass(frozen=True)
class Fault:
    kind: str = "none"
    victim: int = -1
    steps: int = 0  # after which it strikes
    delay: float = 0
    number: int = signal.SIGTERM


def attempt(output: Path, settings: list[str], fault: Fault) -> str | None:
    """Trains until the fault ends the attempt, or a signal after it. Returns the message of a failure."""
    os.chdir(output.parent)  # by which orphans are found
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, a run ignores it
    experiment = prepare(load_config("quickstart.yaml", [*settings, f"output={output}"]))
    load_sample, samples = experiment.batches._sample, AppendedFile(output / "samples.log")

    def recording(step, index, repeat):
        samples.write(f"{os.environ['MASTER_PORT']} {step} {index}\n".encode())
        return load_sample(step, index, repeat)

    experiment.batches._sample = recording
    is_victim = experiment.task_model.grid.rank == fault.victim
    with _read_errors(is_victim and fault.kind == "read error"), opened_run(experiment, RunLog()) as run:
        if is_victim:
            threading.Thread(target=_strike, args=(fault, run), daemon=True).start()
        try:
            Trainer(run).train()
        except InputError as error:
            if fault.kind not in ("worker", "data"):
                raise
            return str(error)
        finally:
            samples.flush()
    return None


@contextmanager
def _read_errors(wanted: bool):
    """The first opening of each checkpoint file and image fails."""
    opening, met = Path.open, set()

    def failing(path, mode="r", *arguments, **options):
        is_chosen = path.suffix == ".png" or path.parent.name.removeprefix("step-").isdecimal()
        if wanted and mode == "rb" and is_chosen and path not in met:
            met.add(path)
            raise OSError(errno.EIO, "Input/output error")
        return opening(path, mode, *arguments, **options)

    with patch.object(Path, "open", failing):
        yield


def _strike(fault: Fault, run) -> None:
    def wait_for_steps(count):
        goal = run.progress.step + count
        wait_until(lambda: run.progress.step >= goal, pause=0.001)

    wait_for_steps(fault.steps)
    if fault.kind == "rank while saving":
        wait_until(lambda: any(run.folder.glob("checkpoints/*.partial/*")), pause=0.001)
    else:
        time.sleep(fault.delay)
    if fault.kind.startswith("rank"):
        (run.folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault.kind == "worker":
        for worker in multiprocessing.active_children():
            worker.kill()
    elif fault.kind == "data":
        root = Path(run.experiment.config.data.root)
        root.rename(root.with_name("away"))
    else:
        if fault.kind == "full disk":
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            wait_for_steps(4)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        os.kill(os.getpid(), fault.number)


def _flip_a_bit(output: Path, chance: random.Random) -> None:
    newest, _, *_ = checkpoint_folders(output / "checkpoints").values()
    path = chance.choice(sorted(path for path in newest.iterdir() if path.stat().st_size))
    content = bytearray(path.read_bytes())
    content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
    path.write_bytes(content)


def _kill_the_launcher(output: Path, settings: list[str], processes: int, steps: int) -> None:
    options = as_options(" ".join([*settings, f"output={output}"]))
    before, launcher = status_of(output), start(ROOT / "launch.sh", "--nproc", processes, *options, cwd=output.parent)
    wait_until(lambda: status_of(output)["pid"] != before["pid"])
    first = status_of(output)["step"]
    wait_until(lambda: status_of(output)["step"] >= first + steps, pause=0.005)
    launcher.kill()
    finish(launcher, 60)
    assert status_of(output)["status"] == "stopped"


def _processes_in(folder: Path) -> int:
    count = 0
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            count += link.readlink() == folder.resolve()
    return count


def samples_by_step(output: Path) -> dict[int, set[int]]:
    """What the last attempt to reach each step loaded for it."""
    attempts: dict[int, str] = {}
    samples: dict[int, set[int]] = {}
    for port, step, index in map(str.split, (output / "samples.log").read_text().splitlines()):
        if attempts.get(int(step)) != port:
            attempts[int(step)], samples[int(step)] = port, set()
        samples[int(step)].add(int(index))
    return samples


def survive(folder: Path, faults: int, seed: int) -> dict:
    chance, output, data = random.Random(seed), folder / "faulty", folder / "data"
    write_images(data, {f"{split}/{name}": count for split, count in (("train", 50), ("val", 7)) for name in "abc"})
    recipe = [*RECIPE.split(), f"data.root={data}", f"train.epochs={faults + 2}"]  # of 10 steps each
    on_ranks(1, attempt, folder / "whole", recipe, Fault())
    unrecorded = set()  # the steps of the real launcher's ranks
    for number in range(faults):
        kind, (processes, layout) = KINDS[number % len(KINDS)], LAYOUTS[number % len(LAYOUTS)]
        transport, workers = chance.choice(["direct", "native"]), int(kind in ("worker", "launcher", "rank"))
        settings = [*recipe, *layout.split(), f"parallel.transport={transport}", f"data.workers={workers}"]
        moment = (chance.randrange(processes), chance.randint(4, 6), chance.uniform(0, 0.03))
        fault = Fault(kind, *moment, chance.choice(STOP_SIGNALS))
        if kind == "flipped bit":
            _flip_a_bit(output, chance)
        if kind == "launcher":
            first = next(iter(checkpoint_folders(output / "checkpoints")))
            _kill_the_launcher(output, settings, processes, fault.steps)
            unrecorded |= set(range(first + 1, status_of(output)["step"] + 1))
        elif kind.startswith("rank"):
            with suppress(RuntimeError):
                on_ranks(processes, attempt, output, settings, fault, timeout=100)
            (output / "killed").unlink()
        else:
            on_ranks(processes, attempt, output, settings, fault, timeout=100)
            saved = next(iter(checkpoint_folders(output / "checkpoints")))
            ending, status = "failed" if kind in ("worker", "data") else "stopped", status_of(output)
            assert (status["status"], status["step"]) == (ending, saved), f"{fault} on {layout}, {transport}: {status}"
        if kind == "data":
            data.with_name("away").rename(data)
        print(f"{kind} on {layout}, {transport}: {status_of(output)['status']} at step {status_of(output)['step']}")
    on_ranks(2, attempt, output, recipe, Fault())

    whole, faulty = metrics(folder / "whole"), metrics(output)
    expected, loaded = samples_by_step(folder / "whole"), samples_by_step(output)
    return {
        "steps": len(whole),
        "faults": faults,
        "orphans": _processes_in(folder),
        "each step logged once": [record["step"] for record in faulty] == list(range(1, len(whole) + 1)),
        "same samples in every step": all(loaded[step] == expected[step] for step in expected.keys() - unrecorded),
        "largest loss difference": max(abs(a["loss"] - b["loss"]) for a, b in zip(whole, faulty, strict=True)),
    }
