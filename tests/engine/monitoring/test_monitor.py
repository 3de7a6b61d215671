"""A loss's named terms, in each place that a record goes to."""

import json
import sys
from contextlib import closing

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.runs import config
from vit2d.engine.monitoring import Monitor, on_terminal
from vit2d.engine.tasks import task_for
from vit2d.engine.training.goal import Goal

TRAINING = {"step": 1, "epoch": 1, "loss": 1.5, "loss_dino": 1.25, "loss_koleo": 0.25, "loss_scale": 1024.0}
SPEED = {"lr": 0.1, "images_per_second": 5.0}
VALIDATION = {"val_loss": 2.5, "val_loss_dino": 2.0, "val_loss_koleo": 0.5, "val_samples": 4}


def test_named_loss_terms_follow_the_total_in_every_log(tmp_path, capsys):
    record = TRAINING | SPEED | VALIDATION
    with on_terminal(sys.stdout), closing(Monitor(tmp_path, True, 0, 1, "", "val_loss", None)) as monitor:
        monitor.log(record)

    training, validation = capsys.readouterr().out.splitlines()
    assert "loss 1.5000  loss_dino 1.2500  loss_koleo 0.2500  lr" in training
    assert "loss 2.5000  loss_dino 2.0000  loss_koleo 0.5000  (4 samples)" in validation
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == record
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]
    assert {"train/loss_dino", "train/loss_koleo", "val/loss_dino", "val/loss_koleo"} <= set(tags)


def test_the_lowest_value_of_a_loss_term_is_the_best(tmp_path):
    settings = config(tmp_path, "task.best=val_loss_dino")
    assert Goal.of(task_for(settings.task), settings).lower_is_better
