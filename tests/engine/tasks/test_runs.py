"""Whole runs of each task: resuming, the commands, and weights passed from one task to another."""

import csv
import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics as sklearn_metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.reference import assert_equal
from tests.support.runs import ROOT, cli, losses, metrics, without_pictures, write_images
from tests.support.tasks import MODEL, SMALL_DECODER, TASKS, overrides, transformers_mae, write_masks
from vit2d.engine import train
from vit2d.engine.cli import commands
from vit2d.engine.cli.options import build_parser
from vit2d.engine.config import load_config
from vit2d.engine.pretrained import load_pretrained
from vit2d.engine.training.setup import prepare
from vit2d.models import InputError, full_state_dict, load_model
from vit2d.models.weights import open_weights

AUGMENT = {"crop": "resized", "scale": [0.5, 1], "hflip": 0.5, "color_jitter": 0.2}
PICTURES = {
    "classification": {"val/confusion_matrix"},
    "multilabel": {"val/ap_by_tag"},
    "regression": {f"val/scatter_{number}" for number in (1, 2, 3, 4)},
    "segmentation": {"val/iou_by_class"},
    "mae": set(),
}


def run(task, output, **more):
    special = {"classification": {"task.balanced_sampling": True}, "multilabel": {"augment.cutmix": 1.0}}.get(task, {})
    return train(
        "quickstart.yaml", overrides(task, output) | {"augment": AUGMENT, "train.ema_decay": 0.9} | special | more
    )


def run_each(folder, more, draws=False):
    with nullcontext() if draws else without_pictures():
        for task in TASKS:
            run(task, folder / task, **more)


@pytest.mark.slow
def test_each_task_resumes_mid_epoch_on_other_grids(ranks, tmp_path):
    run_each(tmp_path / "whole", {})
    ranks(4, run_each, tmp_path / "parts", {"train.max_steps": 2, "parallel.transport": "native"})
    ranks(3, run_each, tmp_path / "parts", {"train.max_steps": 4, "parallel.grid": "1x3", "train.accumulation": 2})
    ranks(4, run_each, tmp_path / "parts", {"parallel.grid": "4x1", "data.workers": 1, "train.recompute": True}, True)
    for task in TASKS:
        whole, parts = (tmp_path / name / task for name in ("whole", "parts"))
        assert len(losses(whole)) == 6, task
        assert losses(parts) == pytest.approx(losses(whole), rel=1e-5), task
        assert metrics(parts)[-1]["val_ema_loss"] == pytest.approx(metrics(whole)[-1]["val_ema_loss"], rel=1e-5)
        assert_equal(load_file(parts / "model.safetensors"), load_file(whole / "model.safetensors"), 1e-4)
        images = EventAccumulator(str(parts / "tensorboard")).Reload().Tags()["images"]
        assert set(images) == PICTURES[task] | {"val/predictions", "overview/val_predictions"}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_each_task_in_half_precision(ranks, tmp_path, precision):
    short = {"train.max_steps": 3, "train.ema_decay": None}
    run_each(tmp_path / "full", short)
    half = {"train.precision": precision, "train.initial_scale": 256, "parallel.transport": "native"}
    ranks(4, run_each, tmp_path / "half", short | half)
    for task in TASKS:
        full, found = (losses(tmp_path / name / task) for name in ("full", "half"))
        assert found != full, task
        assert found == pytest.approx(full, abs=0.02), task


def on_files(output, task, data, **more):
    given = {"task": task, "model": MODEL, "data": data, "train": {"batch_size": 4, "epochs": 1}, "output": output}
    return train("quickstart.yaml", given | more)


def read_csv(path):
    return list(csv.DictReader(path.open()))


def test_tags_from_a_list_to_scores_and_predictions(tmp_path, capsys):
    root = write_images(tmp_path / "data", {"x": 8})
    tags = ["cat;outdoor", "", "=dog", "outdoor", "cat", "=dog;outdoor", "cat;=dog", "outdoor"]
    (root / "train.csv").write_text("file,tags\n" + "".join(f"x/{n}.png,{cell}\n" for n, cell in enumerate(tags)))
    on_files(tmp_path / "run", "multilabel", {"source": "list", "root": root})
    # The same tags as columns, in another order.
    names = ["outdoor", "=dog", "cat"]
    true = np.array([[name in cell.split(";") for name in names] for cell in tags])
    rows = [f"x/{n}.png," + ",".join(map(str, row.astype(int))) for n, row in enumerate(true)]
    (root / "wide.csv").write_text("\n".join(["file," + ",".join(names), *rows]))
    assert cli(capsys, "eval", tmp_path / "run", "--data", root / "wide.csv", "--output", tmp_path / "s.json")[0] == 0
    assert cli(capsys, "predict", tmp_path / "run", root / "x", "--output", tmp_path / "p.csv")[0] == 0
    predicted = [[float(row[title]) for title in ("outdoor", "'=dog", "cat")] for row in read_csv(tmp_path / "p.csv")]
    scores = json.loads((tmp_path / "s.json").read_text())
    assert scores["map"] == pytest.approx(100 * sklearn_metrics.average_precision_score(true, predicted))
    assert [(line["name"], line["samples"]) for line in scores["classes"]] == [("=dog", 3), ("cat", 3), ("outdoor", 4)]
    everything = cli(capsys, "predict", tmp_path / "run", root / "x/0.png", "--set", "task.threshold=0.01")[1]
    assert all(name in everything for name in names)
    cli(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format", "transformers")
    assert cli(capsys, "predict", tmp_path / "hf", root / "x/0.png", "--set", "task.threshold=0.01")[1] == everything


def test_numbers_come_back_in_their_own_units_everywhere(tmp_path, capsys):
    root, ages = write_images(tmp_path / "data", {"x": 8}), [1990, 2001, 2010, 1985, 1999, 2020, 2003, 1970]
    (root / "train.csv").write_text(
        "id,file,year,lat\n" + "".join(f"{n},x/{n}.png,{a},{-n / 10}\n" for n, a in enumerate(ages))
    )
    data = {"source": "list", "root": root, "val_fraction": 0, "columns": {"label": ["year", "lat"]}}
    on_files(tmp_path / "run", "regression", data)
    assert "labels from year, lat" in capsys.readouterr().out
    cli(capsys, "predict", tmp_path / "run", root / "x", "--output", tmp_path / "p.csv")
    predicted = torch.tensor([[float(row["year"]), float(row["lat"])] for row in read_csv(tmp_path / "p.csv")])
    assert (predicted[:, 0] - 2000).abs().max() < 40
    cli(capsys, "eval", tmp_path / "run", "--output", tmp_path / "s.json")
    year = json.loads((tmp_path / "s.json").read_text())["classes"][0]
    assert year["mae"] == pytest.approx(sklearn_metrics.mean_absolute_error(ages, predicted[:, 0]), rel=1e-4)

    cli(capsys, "export", tmp_path / "run", tmp_path / "timm")
    ours, report = load_model(tmp_path / "run")
    images = torch.stack([report.preprocessing.apply(Image.open(root / f"x/{n}.png"), (12, 12)) for n in range(8)])
    exported = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True)
    for model in (ours, exported, load_model(tmp_path / "timm")[0]):
        assert_equal(model.eval()(images), predicted, 1e-3)
    cli(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format", "transformers", "--dtype", "bf16")
    (root / "other.csv").write_text((root / "train.csv").read_text().replace("id,file,year,lat", "id,file,Year,LAT"))
    scores = json.loads((tmp_path / "s.json").read_text())
    for export in ("timm", "hf"):
        cli(capsys, "eval", tmp_path / export, "--data", root / "other.csv", "--output", tmp_path / "again.json")
        again = json.loads((tmp_path / "again.json").read_text())
        assert (again["mae"], again["loss"]) == pytest.approx((scores["mae"], scores["loss"]), rel=0.003)


def segment(run, root, output):
    """Not through `main`, which would take the ranks' process group down."""
    commands.predict(
        build_parser().parse_args(["predict", str(run), str(root / "val/images"), "--output", str(output)])
    )
    commands.eval(build_parser().parse_args(["eval", str(run), "--data", str(root), "--output", f"{output}.json"]))


@pytest.mark.parametrize("processes", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_written_masks_have_the_scores_that_eval_gives(ranks, tmp_path, processes):
    """The images are larger and smaller than the model's input, with masks in colour."""
    colours = np.array([[0, 0, 0], [0, 200, 0], [255, 0, 9]], dtype=np.uint8)
    sizes = [(12, 12), (31, 20), (7, 40), (5, 9), (13, 12)]
    root = tmp_path / "data"
    masks = write_masks(
        root, 5, sizes.__getitem__, lambda mask, stem: Image.fromarray(colours[mask]).save(f"{stem}.png")
    )
    result = on_files(tmp_path / "run", "segmentation", {"source": "masks", "root": root})
    ranks(processes, segment, tmp_path / "run", root, tmp_path / "out")
    written = [np.asarray(Image.open(tmp_path / f"out/{n}.png")) for n in range(5)]
    assert [picture.shape[:2] for picture in written] == sizes
    predicted = np.concatenate([(picture[..., None, :] == colours).all(-1).argmax(-1).ravel() for picture in written])
    true = np.concatenate([masks["val", n].ravel() for n in range(5)])
    scores = json.loads((tmp_path / "out.json").read_text())
    assert len(set(predicted)) == 3
    assert (scores["samples"], result.scores["val_samples"]) == (5, 5)
    ious = 100 * sklearn_metrics.jaccard_score(true, predicted, average=None)
    assert [line["iou"] for line in scores["classes"]] == pytest.approx(ious.tolist())
    assert [line["name"] for line in scores["classes"]] == ["#000000", "#00c800", "#ff0009"]
    assert result.scores["val_miou"] == pytest.approx(ious.mean(), abs=0.1)


def test_masks_are_resized_back_and_never_written_over_other_files(tmp_path, capsys):
    root, run = tmp_path / "data", tmp_path / "run"
    write_masks(root, 2, (30, 20))
    on_files(run, "segmentation", {"source": "masks", "root": root, "fit": "resize"})
    assert cli(capsys, "export", run, tmp_path / "whole")[0] == 0
    for weights, name in ((run, "a"), (tmp_path / "whole", "b"), (run / "model.safetensors", "c")):
        assert cli(capsys, "predict", weights, root / "val/images", "--output", tmp_path / name)[0] == 0
        assert (tmp_path / name / "1.png").read_bytes() == (tmp_path / "a/1.png").read_bytes()
    mask = Image.open(tmp_path / "a/1.png")
    assert (mask.mode, mask.size) == ("P", (20, 30))
    refusals = {(): "name a folder", ("--output", root / "val/masks"): "predict into a new or empty folder"}
    for flags, message in refusals.items():
        status, _, errors = cli(capsys, "predict", run, root / "val/images", *flags)
        assert status == 1
        assert message in errors
    assert "gets the ViT alone" in cli(capsys, "export", run, tmp_path / "timm", "--format", "timm")[1]
    assert timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).num_classes == 0


@pytest.mark.parametrize("task", ["classification", "segmentation", "mae"])
def test_a_run_of_mae_on_a_folder_without_labels_starts_other_tasks(tmp_path, capsys, task):
    root = write_images(tmp_path / "data", {".": 3, "deep/er": 4})
    on_files(tmp_path / "mae", {"name": "mae", **SMALL_DECODER}, {"source": "folder", "root": root})
    assert "6 training and 1 validation" in capsys.readouterr().out
    given = overrides(task, tmp_path / "next") | {"model": {"name": None, "weights": tmp_path / "mae"}}
    task_model = prepare(load_config("quickstart.yaml", given=given)).task_model
    load_pretrained(task_model)
    trained, loaded = load_file(tmp_path / "mae/model.safetensors"), full_state_dict(task_model.model)
    for name, tensor in trained.items():
        if name.startswith("backbone.") or task == "mae":
            assert torch.equal(loaded[name.replace("backbone.", task_model.backbone_prefix)], tensor), name
    assert train("quickstart.yaml", given | {"train.max_steps": 1, "optimizer.layer_decay": 0.5}).finished


def test_maes_fixed_positions_are_those_of_transformers(tmp_path):
    from transformers.models.vit_mae.modeling_vit_mae import build_2d_sinusoidal_position_embedding

    # Its model swaps the two halves, as the published weights have them.
    theirs = build_2d_sinusoidal_position_embedding(3, 3, 12, cls_token=True).roll(6, 1)[None]
    run("mae", tmp_path, **{"model.embed_dim": 12, "train.max_steps": 2})
    assert_equal(load_file(tmp_path / "model.safetensors")["backbone.pos_embed"], theirs.detach(), 1e-6)


def test_mae_shows_the_visible_patches_as_they_were(tmp_path, capsys):
    root = write_images(tmp_path / "data", {".": 1}, size=(12, 12))
    transformers_mae().save_pretrained(tmp_path / "mae")
    normalisation = ["--set", "data.mean=0.5", "--set", "data.std=0.5"]
    assert cli(capsys, "predict", tmp_path / "mae", root, "--output", tmp_path / "out", *normalisation)[0] == 0
    same = np.asarray(Image.open(tmp_path / "out/0.png")) == np.asarray(Image.open(root / "0.png"))
    assert same.reshape(3, 4, 3, 4, 3).all((1, 3, 4)).sum() == 3  # of 9, at the weights' mask ratio of 0.6


@pytest.mark.parametrize(
    ("task", "change", "message"),
    [
        ("regression", {"augment.mixup": 0.2}, "mixup and augment.cutmix are for classification"),
        ("regression", {"task.balanced_sampling": True}, "needs one class for each image"),
        ("regression", {"task.best": "val_r3"}, "does not score. Did you mean 'val_r2'"),
        ("regression", {"task.mask_ratio": 0.5}, "task.mask_ratio is for mae, and this is regression"),
        ("regression", {"data.source": "digits", "data.train": None, "data.val": None}, "needs numbers for each image"),
        ("multilabel", {"task.class_weights": {"f": 2}}, "names 'f', which is no class"),
        ("classification", {"task.class_weights": [1, 2]}, "has 2 numbers, for 5 classes"),
        ("classification", {"task.class_weights": "equal"}, "should be balanced, or numbers"),
        ("classification", {"task.class_weights": "balanced", "task.balanced_sampling": True}, "would correct twice"),
        ("segmentation", {"data.train": [(np.zeros((1, 2), np.uint8), np.array([[0, 255]]))]}, "only one class"),
        ("segmentation", {"augment.auto_augment": "3a"}, "not its mask's"),
        ("segmentation", {"task.layers": [2]}, "blocks are 0 to 1"),
        ("segmentation", {"model.img_size": 13}, "needs whole patches"),
        ("segmentation", {"train.loss": "bce"}, "train.loss would have no effect: it is for classification"),
        ("mae", {"train.label_smoothing": 0.2}, "would have no effect: mae has no labels to smooth"),
        ("mae", {"task.mask_ratio": 0.95}, "leaves 0 of 9 patches visible"),
    ],
)
def test_settings_that_do_not_suit_the_task_are_refused(tmp_path, task, change, message):
    with pytest.raises(InputError, match=message):
        train("quickstart.yaml", overrides(task, tmp_path / "run") | change)
    assert not (tmp_path / "run").exists()


BRIGHTNESS = '''"""The mean brightness of each image."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..config import Config, PositiveFloat, Section
from ..data import Batch
from .classification import CLASSIFICATION_KEYS
from .recipe import TaskRecipe
from .task import Setup, Task


class Keys(Section):
    delta: PositiveFloat = 1.0


class Brightness(Task):
    labels = "none"
    predicts_images = False
    unused_keys = CLASSIFICATION_KEYS

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        return TaskRecipe({"augment.hflip": 0.5}, uses_drop_path=True)

    def build(self, setup: Setup) -> nn.Module:
        self._keys = setup.task_keys(Keys)
        return setup.backbone(num_classes=1)

    def state(self) -> dict[str, float]:
        return dict(self._keys)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        brightness = batch.inputs.mean((1, 2, 3))
        return F.huber_loss(outputs[:, 0].float(), brightness, reduction="none", delta=self._keys.delta)
'''


@pytest.mark.slow
def test_a_built_in_task_takes_one_file_and_one_line(tmp_path):
    package = tmp_path / "vit2d"
    for folder in ("configs", "engine", "models"):
        shutil.copytree(ROOT / folder, package / folder)
    (package / "engine/tasks/brightness.py").write_text(BRIGHTNESS)
    registry = package / "engine/registry.py"
    line = '    "brightness": "vit2d.engine.tasks.brightness:Brightness",\n'
    registry.write_text(registry.read_text().replace("TASKS = {\n", "TASKS = {\n" + line))
    root = write_images(tmp_path / "data", {".": 6})
    (tmp_path / "a.yaml").write_text(
        "task: {name: brightness, delta: 0.5}\nmodel: {name: vit_micro_2d_patch4_8, depth: 1}\n"
        "data: {source: folder, root: data, workers: 0}\ntrain: {max_steps: 1}\noutput: run\n"
    )
    program = """
from vit2d.engine.cli import main
assert main("train --config a.yaml --set task.delt=1".split()) == 1
assert main("train --config a.yaml".split()) == 0
assert main("predict run data --output predicted.jsonl".split()) == 0
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "unknown key 'task.delt'. Did you mean 'delta'?" in result.stderr
    assert "augment.hflip=0.5" in result.stdout
    assert open_weights(tmp_path / "run").task == {"name": "brightness", "state": {"delta": 0.5}}
    assert len((tmp_path / "predicted.jsonl").read_text().splitlines()) == len(list(root.iterdir()))
