"""Whole runs of dino and distill: their grids, resumes, scores, results and refusals."""

import json
import random
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from sklearn.neighbors import KNeighborsClassifier

from tests.support.runs import cli, last_checkpoint, metrics, prepared, run_to_end, status_of, train, write_images
from tests.support.tasks import DINO
from vit2d.engine import Predictor
from vit2d.engine.tasks.multi_crop import _cover
from vit2d.models import InputError, full_state_dict, load_model
from vit2d.models.parallel import slots

slow = pytest.mark.slow
IN_FLOAT64 = {"model": {"arguments": {"dtype": torch.float64}}}
CENTRED = f"{DINO} model.drop_path_rate=0.3 train.epochs=1"
GRADUAL = f"{CENTRED} task.centring=sinkhorn task.head_warmup=0.3 task.trained_share=0.5 optimizer.name=adamw"


def run(output, settings):
    train(output, f"{settings} optimizer.lr=0.002 optimizer.eps=1e-4", **IN_FLOAT64)


@slow
@pytest.mark.parametrize("recipe", [CENTRED, GRADUAL], ids=["centred", "gradual"])
def test_a_run_is_the_same_on_any_grid_and_across_a_resume(ranks, tmp_path, recipe):
    """The last step has one sample, and so KoLeo has no neighbour."""
    run(tmp_path / "alone", recipe)
    ranks(4, run, tmp_path / "moved", f"{recipe} train.max_steps=3 parallel.grid=2x2 train.accumulation=2")
    elsewhere = "parallel.grid=4x1 parallel.token_split=2 train.recompute=true parallel.transport=native"
    ranks(4, run, tmp_path / "moved", f"{recipe} {elsewhere}")
    expected, found = (last_checkpoint(tmp_path / name)[0] for name in ("alone", "moved"))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)  # the local crops' positions are resized in fp32
    assert expected["model.head.centre"].abs().min() > 0
    assert not torch.equal(expected["model.backbone.norm.weight"], expected["student.backbone.norm.weight"])
    assert [record["step"] for record in metrics(tmp_path / "moved")] == list(range(6))
    for key in ("loss_dino", "loss_ibot", "loss_koleo", "val_knn", "val_prototypes_used"):
        assert metrics(tmp_path / "moved")[-1][key] == pytest.approx(metrics(tmp_path / "alone")[-1][key], abs=1e-6)


def test_the_teacher_is_the_moving_average_and_the_result(tmp_path, capsys):
    settings = f"{DINO} train.max_steps=1 task.teacher_momentum=[0.75,0.75]"
    start = full_state_dict(prepared(tmp_path / "new", settings).task_model.model)
    student = full_state_dict(train(tmp_path / "run", settings).experiment.task_model.model)
    teacher = {name: start[name].lerp(student[name], 0.25) for name in start if name.startswith("backbone.")}
    assert not torch.equal(student["backbone.mask_token"], start["backbone.mask_token"])
    for source in (tmp_path / "run/model.safetensors", tmp_path / "run/checkpoints/step-00000001"):
        model, _ = load_model(source, quiet=True)
        found = {f"backbone.{name}": tensor for name, tensor in full_state_dict(model, mask_token=True).items()}
        torch.testing.assert_close(found, teacher)

    assert cli(capsys, "export", tmp_path / "run", tmp_path / "out")[0] == 0
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(exported(images), model.eval()(images))
    tuned = prepared(tmp_path / "tuned", f"model.weights={tmp_path / 'run'} train.max_steps=1 optimizer.lr=0")
    weights = full_state_dict(run_to_end(tuned).experiment.task_model.model)
    torch.testing.assert_close(weights["blocks.1.mlp.fc1.weight"], teacher["backbone.blocks.1.mlp.fc1.weight"])


def test_knn_is_scikit_learns_from_step_0_and_in_eval(tmp_path, capsys):
    experiment = prepared(
        tmp_path, f"{DINO} train.epochs=1 data.max_train_samples=90 train.batch_size=45 task.knn_samples=50", True
    )
    run_to_end(experiment)
    first, *_, last = metrics(tmp_path)
    assert first.keys() == {"step", "val_knn", "val_effective_rank", "val_prototypes_used", "val_samples"}
    model = load_model(tmp_path, quiet=True)[0].eval()

    def embedded(loader):
        batches = list(loader.batches.one_epoch())
        features = torch.cat([model(batch.inputs) for batch in batches]).detach()
        return F.normalize(features.double()), torch.cat([batch.targets["label"] for batch in batches])

    classifier = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    classifier.fit(*embedded(experiment.validation.references))
    features, labels = embedded(experiment.validation)
    assert last["val_knn"] == pytest.approx(100 * classifier.score(features, labels))
    shares = np.linalg.svd(features, compute_uv=False) / np.linalg.norm(features, "nuc")
    assert last["val_effective_rank"] == pytest.approx(np.exp(-shares @ np.log(shares)), rel=0.01)
    assert cli(capsys, "eval", tmp_path, "--output", tmp_path / "scores.json")[0] == 0
    assert json.loads((tmp_path / "scores.json").read_text())["knn"] == last["val_knn"]
    events = b"".join(path.read_bytes() for path in tmp_path.glob("tensorboard/*"))
    assert b"val/views" in events
    assert b"val/patch_features" in events


def test_step_0_can_be_the_best_and_a_collapse_stops_the_run(tmp_path):
    train(tmp_path / "base", "data.max_train_samples=300 train.batch_size=30 optimizer.name=adamw optimizer.lr=0.01")
    settings = f"{DINO} model.weights={tmp_path / 'base'} data.max_train_samples=200 train.eval_every_steps=1"
    experiment = prepared(tmp_path / "run", f"{settings} optimizer.lr=0 task.teacher_momentum=[0,0]")

    def destroy(model, step):
        if step == 2:
            model.backbone.norm.weight.zero_()
            model.backbone.norm.bias.fill_(1)

    experiment.task_model.task.after_step = destroy
    with pytest.raises(InputError, match=r"collapsed at step 3: .* last good at step 2\..* of step 0 is kept"):
        run_to_end(experiment)
    assert status_of(tmp_path / "run")["status"] == "failed"
    best, base = (load_model(tmp_path / name, best=name == "run", quiet=True)[0] for name in ("run", "base"))
    assert torch.equal(best.norm.weight, base.norm.weight)


def test_the_heads_are_fitted_before_the_body_moves(tmp_path):
    train(tmp_path / "base", "train.max_steps=1")
    base = load_file(tmp_path / "base/model.safetensors")
    settings = f"{DINO} model.weights={tmp_path / 'base'} task.head_warmup=0.3 task.trained_share=0.5"

    def moved(steps):
        state = full_state_dict(
            train(tmp_path / "run", f"{settings} train.max_steps={steps}").experiment.task_model.model
        )
        return {name for name in base if "head" not in name and not torch.equal(state[f"backbone.{name}"], base[name])}

    assert moved(3) == set()
    assert moved(4) == {name for name in base if name.startswith(("blocks.1.", "norm."))}


def test_student_and_teacher_share_a_quantized_body(tmp_path):
    train(tmp_path / "base", "train.max_steps=1")
    settings = f"{DINO} model.weights={tmp_path / 'base'} model.lora.rank=2 model.quantization=int8"
    train(tmp_path / "whole", settings)
    train(tmp_path / "run", f"{settings} train.max_steps=3")
    average = train(tmp_path / "run", settings).optimization.average
    assert all(".lora." in name or name.startswith("head.") for name in average.by_name)
    tensors = last_checkpoint(tmp_path / "run")[0]
    assert not any(name.endswith("qkv.weight") for name in tensors)
    torch.testing.assert_close(tensors, last_checkpoint(tmp_path / "whole")[0], atol=0, rtol=0)
    adapters = [slot for slot in slots(load_model(tmp_path / "run", quiet=True)[0]) if slot.name.endswith(".lora.B")]
    assert all(slot.read().abs().max() > 0 for slot in adapters)
    assert adapters


@pytest.mark.parametrize(
    ("counts", "has_classes"),
    [({"a": 20, "b": 20}, True), ({".": 40}, False), ({".": 20, "a": 10, "b": 10}, False), ({"a": 40}, False)],
    ids=["classes", "flat", "partly", "one folder"],
)
def test_every_image_is_used_and_classes_only_if_all_have_one(tmp_path, capsys, counts, has_classes):
    root = write_images(tmp_path / "data", counts)
    settings = f"{DINO} data.source=folder data.root={root} data.max_train_samples=null"
    train(tmp_path / "run", f"{settings} train.max_steps=1")
    assert "36 training and 4 validation samples" in capsys.readouterr().out
    train(tmp_path / "run", f"{settings} train.max_steps=2")
    assert all(("val_knn" in record) == has_classes for record in metrics(tmp_path / "run"))
    assert cli(capsys, "eval", tmp_path / "run")[0] == 0


def test_a_partly_labelled_list_loses_no_image(tmp_path):
    root = write_images(tmp_path / "data", {".": 30})
    (root / "list.csv").write_text(
        "path,label\n" + "".join(f"{n}.png,{['cat', 'dog', ''][n % 3]}\n" for n in range(30))
    )
    experiment = prepared(tmp_path / "run", f"{DINO} data.source=list data.root={root} data.train=list.csv")
    assert experiment.batches.order.size + experiment.validation.samples == 30
    assert experiment.validation.references is None


def test_views_of_deep_bands_keep_their_levels(tmp_path):
    ramps = np.linspace(0, 1, 32 * 32 * 5).reshape(32, 32, 5)
    data = {"source": "custom", "train": [(60_000 * ramps).astype(np.uint16)] * 8, "val_fraction": 0}
    settings = f"{DINO} model.in_chans=5 data.value_range=[0,65535] task.jitter=0.4"
    batch = next(prepared(tmp_path, settings, data=data).batches.between(1, 1))
    assert batch.inputs.shape == (8, 2, 5, 8, 8)
    assert batch.targets["local_crops"].shape == (8, 2, 5, 4, 4)
    assert all(len(view.unique()) > 256 for view in batch.inputs.flatten(0, 1))


def test_a_mask_has_exactly_its_count():
    random.seed(0)
    for rows, columns, count in [(1, 2, 1), (14, 14, 98), (3, 30, 80), (16, 16, 25)] * 10:
        mask = np.zeros((rows, columns), dtype=bool)
        _cover(mask, count)
        assert mask.sum() == count


def test_the_weight_decay_follows_its_cosine(tmp_path):
    settings = "optimizer.weight_decay=0.1 optimizer.final_weight_decay=0.5 train.max_steps=1"
    groups_at = train(tmp_path, settings).optimization._groups_at
    for step, decay in ((1, 0.1), (6, 0.3), (11, 0.5)):
        assert sorted({group["weight_decay"] for group in groups_at(step)}) == pytest.approx([0, decay])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{DINO} task.gram_weight=1", "set model.weights"),
        (f"{DINO} task.local_size=6", "multiple of 4"),
        (f"{DINO} task.mask_share=[0.5,0.1]", "smaller number first"),
        (f"{DINO} train.ema_decay=0.9", "task.teacher_momentum"),
        ("task.name=distill", "needs task.teacher"),
    ],
)
def test_refusals(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, settings)


def test_a_distilled_classifier_stands_without_its_teacher(tmp_path, capsys):
    longer = "data.max_train_samples=400 data.max_val_samples=100 train.batch_size=20 optimizer.name=adamw"
    fit = partial(train, model={"embed_dim": 24})
    fit(tmp_path / "teacher", f"{longer} optimizer.lr=0.005 train.epochs=5")
    settings = f"{longer} optimizer.lr=0.01 task.name=distill task.teacher={tmp_path / 'teacher'} model.depth=1"
    settings += " train.epochs=5 task.teacher_quantization=int8"
    train(tmp_path / "student", f"{settings} train.max_steps=2")
    train(tmp_path / "student", settings)
    last = metrics(tmp_path / "student")[-1]
    assert last["val_agreement"] > 50
    assert last["val_top1"] > 30

    (tmp_path / "teacher").rename(tmp_path / "gone")
    fit(tmp_path / "teacher", f"{longer} train.max_steps=1")
    with pytest.raises(InputError, match="other weights than when the run began"):
        prepared(tmp_path / "student", settings)
    (tmp_path / "teacher").rename(tmp_path / "gone too")
    assert cli(capsys, "eval", tmp_path / "student", "--output", tmp_path / "scores.json")[0] == 0
    assert json.loads((tmp_path / "scores.json").read_text())["top1"] == last["val_top1"]
    assert Predictor(tmp_path / "student")([Image.new("RGB", (8, 8))])[0]["label"] in set("0123456789")
    assert cli(capsys, "export", tmp_path / "student", tmp_path / "out")[0] == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["label_names"] == list("0123456789")
