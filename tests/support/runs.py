"""Starting runs and commands, and reading what they leave."""

import gzip
import json
import os
import pickle
import struct
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision import datasets

from vit2d.engine.cli import commands, main
from vit2d.engine.cli.options import build_parser
from vit2d.engine.config import load_config
from vit2d.engine.monitoring import Monitor
from vit2d.engine.monitoring.messages import RunLog, on_terminal
from vit2d.engine.training.setup import opened_run, prepare
from vit2d.engine.training.trainer import Trainer
from vit2d.models import full_state_dict
from vit2d.models.checkpoint import whole_checkpoints

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/samples"
BIN = Path(sys.executable).parent
TINY = (
    "model.embed_dim=12 model.num_heads=3 model.depth=2 data.max_train_samples=33 data.max_val_samples=21 "
    "train.batch_size=8 train.epochs=2 train.log_every=1 schedule.warmup_epochs=0.5 "
    "optimizer.name=sgd optimizer.lr=0.05"
)


def config(output, settings="", name="quickstart.yaml", **given):
    """A tiny run on the digits: 5 steps an epoch, the last with one sample."""
    return load_config(name, [*TINY.split(), f"output={output}", *settings.split()], given)


def prepared(output, settings="", pictures=False, **given):
    """TensorBoard's pictures take longer than all the rest of a tiny run, so a test must ask for them."""
    experiment = prepare(config(output, settings, **given))
    if not pictures:
        experiment.task_model.task.pictures = lambda *_: {}
    return experiment


def without_pictures():
    """A context or decorator for runs through `vit2d.engine.train`, for the reason in `prepared`."""
    return patch.object(Monitor, "show", lambda *_: None)


def run_to_end(experiment):
    """As `vit2d.engine.train`, but gives the run's parts."""
    with on_terminal(sys.stdout), RunLog() as run_log, opened_run(experiment, run_log) as run:
        Trainer(run).train()
    return run


def train(output, settings="", **given):
    return run_to_end(prepared(output, settings, **given))


def train_each(folder, settings_by_name, pictures=False):
    for name, settings in settings_by_name.items():
        train(folder / name, settings, pictures=pictures)


def metrics(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def status_of(output):
    return json.loads(Path(output, "status.json").read_text())


def losses(output):
    return [record["loss"] for record in metrics(output)]


def last_checkpoint(output):
    """Every tensor of the newest checkpoint, and its manifest."""
    checkpoint = next(whole_checkpoints(Path(output, "checkpoints")))
    entries = checkpoint.metadata.state_dict_metadata
    tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    checkpoint.load_into(tensors)
    return tensors, checkpoint.manifest


def cli(capsys, *arguments):
    """The exit status, output and errors of a command run in this process."""
    capsys.readouterr()
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def command(*arguments):
    """For a rank of a job, where an error should be raised."""
    options = build_parser().parse_args(list(map(str, arguments)))
    getattr(commands, options.command)(options)


def start(*command, cwd=ROOT, **environment):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "DATA": ""} | environment
    return subprocess.Popen(
        list(map(str, command)), cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, timeout=400):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    return process.returncode, output


def as_options(settings):
    return [word for setting in settings.split() for word in ("--set", setting)]


def write_images(root, counts, size=(10, 8)):
    """`counts` maps a folder under `root` to its number of random PNG files."""
    generator = np.random.default_rng(0)
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = generator.integers(256, size=(*size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / folder / f"{index}.png")
    return root


def write_cifar(root, dataset=datasets.CIFAR10, classes=10):
    folder, generator = root / dataset.base_folder, np.random.default_rng(0)
    folder.mkdir(parents=True)
    for name, _ in dataset.train_list + dataset.test_list:
        batch = {"data": generator.integers(256, size=(4, 3072), dtype=np.uint8)}
        batch["labels" if classes == 10 else "fine_labels"] = generator.integers(classes, size=4).tolist()
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    (folder / dataset.meta["filename"]).write_bytes(
        pickle.dumps({dataset.meta["key"]: [f"c{n}" for n in range(classes)]})
    )
    return folder


def train_in_two_goes(output, settings):
    train(output, f"{settings} train.max_steps=3")
    train(output, settings)


def assert_same_progress(run, expected_run, settings, share):
    """Compares how far the weights moved. The weights themselves would hardly show a wrong rate."""
    start = full_state_dict(prepared(run / "new", settings).task_model.model)  # `run` itself would be resumed
    moved, expected = (
        torch.cat(
            [(tensor - start[name]).flatten() for name, tensor in load_file(folder / "model.safetensors").items()]
        )
        for folder in (run, expected_run)
    )
    error = (moved - expected).norm() / expected.norm()
    assert error <= share, f"the weights' change is off by {error:.3g} of its norm"


def write_idx(folder, compress):
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    for split, count in (("train", 12), ("t10k", 5)):
        images = struct.pack(">4I", 2051, count, 28, 28) + generator.bytes(count * 784)
        labels = struct.pack(">2I", 2049, count) + bytes(index % 10 for index in range(count))
        for name, content in ((f"{split}-images-idx3-ubyte", images), (f"{split}-labels-idx1-ubyte", labels)):
            (folder / (name + ".gz" * compress)).write_bytes(gzip.compress(content) if compress else content)
