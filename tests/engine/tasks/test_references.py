"""Each task's loss, gradients and scores against timm or transformers, torch's losses and scikit-learn, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_class_weight
from timm.models import VisionTransformer

from tests.support.reference import assert_equal, gradients
from tests.support.tasks import MODEL, as_inputs, samples, settings, transformers_mae
from vit2d.engine.config import load_config
from vit2d.engine.inference import evaluate
from vit2d.engine.pretrained import load_pretrained
from vit2d.engine.training.setup import prepare
from vit2d.engine.training.step import accumulate_gradients
from vit2d.models.parallel import fsdp_groups, slots
from vit2d.models.weights import open_weights

slow = pytest.mark.slow
GRIDS = [
    (4, {"grid": "2x2"}),
    pytest.param(4, {"grid": "2x2", "transport": "native", "overlap": 2}, marks=slow),
    pytest.param(4, {"grid": "4x1", "memory": "saving", "token_split": 1}, marks=slow),
    pytest.param(4, {"grid": "4x1", "token_split": 4}, marks=slow),
    pytest.param(4, {"grid": "2x2", "token_split": 2, "transport": "native"}, marks=slow),
    pytest.param(4, {"grid": "1x2"}, marks=slow),
    pytest.param(3, {"grid": "1x3"}, marks=slow),
    pytest.param(1, {}, marks=slow),
]
SMOOTHING = 0.1


def on_every_grid(name="", plain=None, fuller=None):
    """The `fuller` value of the named argument does all that the `plain` one does, which runs on the first grid."""
    if not name:
        return pytest.mark.parametrize(("processes", "parallel"), GRIDS, ids=str)
    others = [pytest.param(*grid.values, fuller, marks=grid.marks) for grid in GRIDS[1:]]
    cases = [(*GRIDS[0], plain), (*GRIDS[0], fuller), *others]
    return pytest.mark.parametrize(("processes", "parallel", name), cases, ids=str)


def step_and_validation(given):
    """Seven samples in three micro-batches, so that on 2x2 and 4x1 rows get unequal shares, or none."""
    experiment = prepare(load_config({"recipe": "none"}, given=given))
    task_model, generator = experiment.task_model, torch.Generator().manual_seed(0)
    load_pretrained(task_model)
    if task_model.builder.weights is None:
        for slot in slots(task_model.model):
            slot.write(0.3 * torch.randn(slot.layout.shape, generator=generator))
    grid, batch = task_model.grid, next(experiment.batches.between(1, 1))
    term = accumulate_gradients(task_model, fsdp_groups(task_model.model), batch, 3, grid.batch_axis.size)["loss"]
    validation = list(experiment.validation.batches.one_epoch())
    found = {
        "loss": grid.gather(term[None]).sum(),
        "gradients": gradients(task_model.model),
        "state": {slot.name: slot.read() for slot in slots(task_model.model)},
        "inputs": grid.gather(batch.inputs).double(),
        "targets": {name: grid.gather(target) for name, target in batch.targets.items()},
        "validation": {
            name: torch.cat([grid.gather(b.targets[name]) for b in validation]) for name in validation[0].targets
        },
        "scores": evaluate(task_model, experiment.validation).scores,
    }
    return found if grid.rank == 0 else found["scores"]


@pytest.fixture
def on_grid(ranks, processes, parallel):
    def run(sections, smoothing=SMOOTHING, **more):
        train = {"batch_size": 7, "shuffle": False, "label_smoothing": smoothing}
        model = more.pop("model", {"name": "vit_micro_2d_patch4_8", **MODEL}) | {"arguments": {"dtype": torch.float64}}
        found, *others = ranks(
            processes, step_and_validation, sections | {"model": model, "train": train, "parallel": parallel, **more}
        )
        assert all(scores == found["scores"] for scores in others)
        return found

    return run


def in_timm(state, classes=5):
    model = VisionTransformer(**MODEL, num_classes=classes).double()
    model.load_state_dict(state)
    return model


def labels_of(task, count, seed):
    return np.stack([label for _, label in samples(task, count, seed)])


def assert_step(found, loss, parameters):
    loss.backward()
    assert_equal(found["loss"], loss.detach())
    assert_equal(found["gradients"], {name: parameter.grad for name, parameter in dict(parameters).items()})


def assert_scores(found, loss, percent=None, **plain):
    expected = {name: 100 * share for name, share in (percent or {}).items()} | plain
    assert found["scores"] == pytest.approx(expected | {"loss": float(loss), "samples": 11}, rel=1e-9)


@on_every_grid("mixup", 0, 0.8)
def test_classification(on_grid, mixup):
    found = on_grid(settings("classification", class_weights="balanced"), augment={"mixup": mixup})
    model, labels = in_timm(found["state"]), labels_of("classification", 21, 0)
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(5), y=labels))
    logits, own = model(found["inputs"]), torch.tensor(labels[:7])
    loss = F.cross_entropy(logits, own, weights, label_smoothing=SMOOTHING)
    if mixup:
        share, partners = found["targets"]["own_weight"], own[[1, 0, 3, 2, 5, 4, 6]]
        sums = [
            F.cross_entropy(logits, y, weights, reduction="none", label_smoothing=SMOOTHING) for y in (own, partners)
        ]
        loss = (share * sums[0] + (1 - share) * sums[1]).sum() / (
            share * weights[own] + (1 - share) * weights[partners]
        ).sum()
    assert_step(found, loss, model.named_parameters())

    true, logits = labels_of("classification", 11, 1), model(as_inputs(samples("classification", 11, 1))).detach()
    predicted, macro = logits.argmax(1), {"average": "macro", "zero_division": 0}
    percent = {
        "top1": metrics.accuracy_score(true, predicted),
        "top5": 1,
        "balanced_accuracy": metrics.balanced_accuracy_score(true, predicted),
        "precision": metrics.precision_score(true, predicted, **macro),
        "recall": metrics.recall_score(true, predicted, **macro),
        "f1": metrics.f1_score(true, predicted, **macro),
        "auc": metrics.roc_auc_score(true, logits.softmax(1), multi_class="ovr"),
    }
    assert_scores(found, metrics.log_loss(true, logits.softmax(1)), percent)


@on_every_grid()
def test_multilabel(on_grid):
    found = on_grid(settings("multilabel", class_weights="balanced", threshold=0.45))
    model, tags = in_timm(found["state"]), torch.tensor(labels_of("multilabel", 21, 0)).double()
    criterion = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - tags).sum(0) / tags.sum(0))
    assert_step(found, criterion(model(found["inputs"]), tags[:7] * 0.9 + 0.05), model.named_parameters())

    true, logits = labels_of("multilabel", 11, 1), model(as_inputs(samples("multilabel", 11, 1))).detach()
    predicted, macro = logits.sigmoid() >= 0.45, {"average": "macro", "zero_division": 0}
    percent = {
        "map": metrics.average_precision_score(true, logits),
        "auc": metrics.roc_auc_score(true, logits),
        "precision": metrics.precision_score(true, predicted, **macro),
        "recall": metrics.recall_score(true, predicted, **macro),
        "f1": metrics.f1_score(true, predicted, **macro),
    }
    assert_scores(found, F.binary_cross_entropy_with_logits(logits, torch.tensor(true).double()), percent)


@on_every_grid()
def test_regression(on_grid):
    found = on_grid(settings("regression"), smoothing=0)
    model, numbers = in_timm(found["state"]), labels_of("regression", 21, 0)
    scaler = StandardScaler().fit(numbers)
    assert_step(
        found, F.mse_loss(model(found["inputs"]), torch.tensor(scaler.transform(numbers[:7]))), model.named_parameters()
    )

    true, outputs = labels_of("regression", 11, 1), model(as_inputs(samples("regression", 11, 1))).detach()
    predicted = scaler.inverse_transform(outputs)
    assert_scores(
        found,
        metrics.mean_squared_error(scaler.transform(true), outputs),
        mae=metrics.mean_absolute_error(true, predicted),
        rmse=metrics.root_mean_squared_error(true, predicted),
        r2=metrics.r2_score(true, predicted),
    )


@on_every_grid("weights", None, [0.5, 1, 2, 3, 0])
def test_segmentation(on_grid, weights):
    found = on_grid(settings("segmentation", detail=2, class_weights=weights))
    state = {name: tensor.requires_grad_() for name, tensor in found["state"].items()}
    body = in_timm({name.removeprefix("backbone."): t for name, t in state.items() if "decoder" not in name}, classes=0)

    def logits_of(images):
        normalised = [
            F.layer_norm(tokens, (15,), state[f"decoder.norms.{n}.weight"], state[f"decoder.norms.{n}.bias"], 1e-6)
            for n, tokens in enumerate(body.forward_intermediates(images, output_fmt="NLC", intermediates_only=True))
        ]
        kernel = torch.cat([state[f"decoder.linears.{n}.weight"] for n in range(2)], dim=1)[..., None, None]
        cells = F.conv2d(torch.cat(normalised, 2).mT.unflatten(2, (3, 3)), kernel, state["decoder.linears.0.bias"])
        return F.interpolate(F.pixel_shuffle(cells, 2), scale_factor=2, mode="bilinear")

    masks = torch.tensor(labels_of("segmentation", 21, 0)[:7]).long()
    weights = weights and torch.tensor(weights).double()
    loss = F.cross_entropy(logits_of(found["inputs"]), masks, weights, ignore_index=255, label_smoothing=SMOOTHING)
    parameters = {f"backbone.{name}": p for name, p in body.named_parameters() if not name.startswith("norm.")}
    assert_step(found, loss, parameters | {name: tensor for name, tensor in state.items() if "decoder" in name})

    masks, logits = labels_of("segmentation", 11, 1), logits_of(as_inputs(samples("segmentation", 11, 1))).detach()
    true, predicted = masks[masks != 255], logits.argmax(1).numpy()[masks != 255]
    percent = {
        "miou": metrics.jaccard_score(true, predicted, average="macro"),
        "dice": metrics.f1_score(true, predicted, average="macro"),
        "pixel_accuracy": metrics.accuracy_score(true, predicted),
    }
    assert_scores(found, F.cross_entropy(logits, torch.tensor(masks).long(), ignore_index=255), percent)


@on_every_grid("normalised", False, True)
def test_mae(on_grid, tmp_path, normalised):
    reference = transformers_mae(norm_pix_loss=normalised)
    reference.save_pretrained(tmp_path)
    sections = settings("mae") | {"task": {"name": "mae"}}  # all else follows the weights
    found = on_grid(sections, smoothing=0, model={"weights": str(tmp_path)})
    reference.double()

    loss = reference(found["inputs"], noise=found["targets"]["order"].argsort(1).double()).loss
    loss.backward()
    theirs = open_weights({name: p.grad for name, p in reference.named_parameters() if p.grad is not None})
    expected = {f"backbone.{name}": tensor for name, tensor in theirs.tensors.items()} | theirs.extra_tensors
    assert_equal(found["loss"], loss.detach())
    assert_equal(found["gradients"], {name: tensor.load() for name, tensor in expected.items()})
    assert len({tuple(order) for order in found["targets"]["order"].tolist()}) == 7

    noise = found["validation"]["order"].argsort(1).double()
    assert_scores(found, reference(as_inputs(samples("mae", 11, 1)), noise=noise).loss.detach())
