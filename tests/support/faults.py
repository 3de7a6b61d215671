"""Killing ranks at random moments, and changing the grid each time."""

import json
import os
import random
import signal
import threading
import time
from pathlib import Path
from typing import Any

from vit2d.engine.config import load_config
from vit2d.engine.messages import RunLog
from vit2d.engine.training.loop import Trainer
from vit2d.engine.training.setup import opened_run, prepare
from vit2d.models.weights.sources.checkpoint_format import checkpoint_folders

from .processes import on_ranks

GRIDS = [(4, "2x2"), (1, "1x1"), (3, "3x1"), (3, "1x3"), (4, "1x2"), (2, "2x1"), (4, "1x4")]
RECIPE = (
    "model.embed_dim=24 model.num_heads=3 model.depth=2 model.drop_path_rate=0.2 data.max_train_samples=150 "
    "data.max_val_samples=20 augment.crop=padded augment.padding=1 augment.mixup=0.4 train.batch_size=16 "
    "train.ema_decay=0.99 train.log_every=1 optimizer.eps=1e-5 checkpoint.every_steps=3"
)


def attempt(output: Path, settings: list[str], victim: int, steps: int, delay: float, in_save: bool) -> None:
    """Trains. After `steps` steps the victim gets SIGKILL: `delay` seconds later, or once a save has begun."""
    experiment = prepare(load_config("quickstart.yaml", [*RECIPE.split(), *settings, f"output={output}"]))
    load_sample = experiment.batches._sample

    def recording(step: int, index: int, repeat: int) -> Any:
        with open(output / "samples.log", "a") as log:
            log.write(f"{os.environ['MASTER_PORT']} {step} {index}\n")
        return load_sample(step, index, repeat)

    def kill(progress: Any, goal: int) -> None:
        while progress.step < goal or (in_save and not any(output.glob("checkpoints/*.partial/*"))):
            time.sleep(0.001)
        time.sleep(0 if in_save else delay)
        (output / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    experiment.batches._sample = recording  # type: ignore[method-assign]
    with opened_run(experiment, RunLog()) as run:
        if experiment.network.grid.rank == victim:
            threading.Thread(target=kill, args=(run.progress, run.progress.step + steps), daemon=True).start()
        Trainer(run).train()


def samples_by_step(output: Path) -> dict[int, set[int]]:
    """What the last attempt to reach each step loaded for it."""
    attempts: dict[int, str] = {}
    samples: dict[int, set[int]] = {}
    for port, step, index in map(str.split, (output / "samples.log").read_text().splitlines()):
        if attempts.get(int(step)) != port:
            attempts[int(step)], samples[int(step)] = port, set()
        samples[int(step)].add(int(index))
    return samples


def survive(folder: Path, kills: int, seed: int) -> dict[str, Any]:
    chance, output = random.Random(seed), folder / "killed"
    length = [f"train.epochs={kills + 1}"]  # an epoch has 10 steps, and no attempt gets that far
    on_ranks(1, attempt, folder / "whole", length, -1, 0, 0, False)
    during_saves = 0
    for number in range(kills):
        processes, grid = GRIDS[number % len(GRIDS)]
        fate = (chance.randrange(processes), chance.randint(2, 7), chance.uniform(0, 0.03), number % 3 == 0)
        try:
            on_ranks(processes, attempt, output, [*length, f"parallel.grid={grid}"], *fate)
        except RuntimeError:
            if not (output / "killed").exists():
                raise
        (output / "killed").unlink()
        in_save = any(output.glob("checkpoints/*.partial"))
        during_saves += in_save
        saved = next(iter(checkpoint_folders(output / "checkpoints")), 0)
        print(f"{grid}: killed rank {fate[0]}{' during a save' * in_save}; the last checkpoint is at step {saved}")
    on_ranks(4, attempt, output, length, -1, 0, 0, False)

    whole, killed = (
        [json.loads(line) for line in (run / "metrics.jsonl").open()] for run in (folder / "whole", output)
    )
    return {
        "steps": len(whole),
        "kills": kills,
        "kills during saves": during_saves,
        "each step logged once": [record["step"] for record in killed] == list(range(1, len(whole) + 1)),
        "same samples in every step": samples_by_step(output) == samples_by_step(folder / "whole"),
        "largest loss difference": max(abs(a["loss"] - b["loss"]) for a, b in zip(whole, killed, strict=True)),
    }
