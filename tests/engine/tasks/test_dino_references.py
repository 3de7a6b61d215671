"""The losses and gradients of dino against lightly around timm, and of distill against timm, in float64."""

import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.models import VisionTransformer

from tests.support.reference import assert_equal, gradients, timm_model
from tests.support.tasks import MODEL, samples
from vit2d.engine.config import load_config
from vit2d.engine.pretrained import load_pretrained
from vit2d.engine.training.moving_average import MovingAverage
from vit2d.engine.training.setup import prepare
from vit2d.engine.training.step import accumulate_gradients, with_teachers_targets
from vit2d.models.architecture import Architecture
from vit2d.models.checkpoint import Description
from vit2d.models.parallel import fsdp_groups, slots
from vit2d.models.preprocessing import Preprocessing
from vit2d.models.weights import save_weights

slow = pytest.mark.slow
HEADS = {"head_dim": 11, "bottleneck_dim": 5, "prototypes": 67}
TEMPERATURE = 0.05
FULLER = {"centring": "sinkhorn", "patch_prototypes": 70, "gram_weight": 2.0}


def job(task, parallel, accumulation, **model):
    data = {"source": "custom", "train": samples("mae", 7, 0), "val_fraction": 0, "mean": 0.5, "std": 0.25}
    model = {"name": "vit_micro_2d_patch4_8", **MODEL, "arguments": {"dtype": torch.float64}} | model
    train = {"batch_size": 7, "max_steps": 10, "accumulation": accumulation}
    sections = {"task": task, "model": model, "data": data, "train": train, "parallel": parallel}
    return prepare(load_config({"recipe": "none"}, given=sections))


def randomise(chosen, seed):
    generator = torch.Generator().manual_seed(seed)
    for slot in chosen:
        slot.write(0.3 * torch.randn(slot.layout.shape, generator=generator) + (slot.attribute == "gain"))
    return {slot.name: slot.read() for slot in chosen}


def step_of(task_model, batch, accumulation):
    grid = task_model.grid
    terms = accumulate_gradients(task_model, fsdp_groups(task_model.model), batch, accumulation, grid.batch_axis.size)
    return {
        "terms": {name.removeprefix("loss_"): grid.gather(term[None]).sum() for name, term in terms.items()},
        "gradients": gradients(task_model.model),
        "inputs": grid.gather(batch.inputs).double(),
    }


def dino_step(keys, parallel, accumulation, weights):
    task = {"name": "dino", "local_crops": 3, "local_size": 8, "teacher_temperature": [TEMPERATURE] * 2}
    experiment = job(task | HEADS | keys, parallel, accumulation, weights=weights)
    task_model = experiment.task_model
    model = task_model.model
    load_pretrained(task_model)
    trained = [slot for slot in slots(model) if slot.parameter.requires_grad]
    found = {"teacher": randomise(trained, 1)}
    teacher = MovingAverage.of(trained, task_model.config, task_model.task)
    found["student"] = randomise(trained, 2)
    model.head.centre.copy_(0.1 * torch.randn(2, 67, generator=torch.Generator().manual_seed(3)))
    found["centre"] = model.head.centre.clone()
    batch = next(experiment.batches.between(1, 1))
    with patch("vit2d.engine.tasks.prototype_losses.LOGITS_PER_CHUNK", 200):
        found |= step_of(task_model, with_teachers_targets(task_model, teacher, batch, accumulation), accumulation)
    task_model.task.after_step(model, 1)
    found["next_centre"] = model.head.centre
    return found | {name: task_model.grid.gather(target) for name, target in batch.targets.items()}


def saved(path, model, architecture, preprocessing, names=None):
    save_weights(path, model.state_dict(), Description(architecture, preprocessing, names))
    return str(path)


@pytest.fixture
def in_float64():
    """lightly makes its temperatures and centres in the default type."""
    yield lambda: torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("processes", "parallel", "accumulation", "keys"),
    [
        (1, {}, 1, {}),
        (1, {}, 2, FULLER),
        pytest.param(6, {"grid": "2x3"}, 3, {}, marks=slow),
        pytest.param(6, {"grid": "2x3", "transport": "native", "memory": "saving"}, 2, FULLER, marks=slow),
        pytest.param(4, {"grid": "2x2", "token_split": 2}, 2, FULLER, marks=slow),
        pytest.param(4, {"grid": "4x1", "token_split": 1}, 3, FULLER, marks=slow),
    ],
    ids=str,
)
def test_dino(ranks, tmp_path, in_float64, processes, parallel, accumulation, keys):
    from tests.support.dino import LightlyDino, LightlyLoss

    anchor = timm_model(num_classes=0)
    weights = saved(tmp_path / "start.safetensors", anchor, Architecture(**MODEL, num_classes=0), Preprocessing())
    found = ranks(processes, dino_step, keys, parallel, accumulation, weights)[0]

    def in_lightly(state):
        vit = VisionTransformer(**MODEL, num_classes=0, dynamic_img_size=True)
        with warnings.catch_warnings(action="ignore"):  # it uses torch's older weight_norm
            model = LightlyDino(vit, *HEADS.values(), keys.get("patch_prototypes"))
        for name, tensor in state.items():
            model.by_our_name(name).data.view(tensor.shape).copy_(tensor)
        return model

    in_float64()
    student = in_lightly(found["student"])
    loss = LightlyLoss(67, keys.get("patch_prototypes"), keys.get("centring") == "sinkhorn")
    if not loss.with_sinkhorn:
        loss.dino.center.copy_(found["centre"][0])
        loss.ibot.center.center.copy_(found["centre"][1])
    crops = (found["inputs"], found["local_crops"].double(), found["masked"])
    terms, tokens = loss(student, in_lightly(found["teacher"]), *crops, TEMPERATURE)
    if "gram_weight" in keys:
        anchored = anchor.forward_features(found["inputs"].transpose(0, 1).flatten(0, 1)).detach()
        own, theirs = (F.cosine_similarity(x[:, 1:, None], x[:, None, 1:], dim=3) for x in (tokens, anchored))
        terms["gram"] = 2 * F.mse_loss(own, theirs)
    terms["loss"] = sum(terms.values())
    terms["loss"].backward()

    assert_equal(found["terms"], {name: term.detach() for name, term in terms.items()})
    assert found["gradients"].keys() == found["student"].keys()
    for name, gradient in found["gradients"].items():
        tolerance = 1e-6 if name == "backbone.pos_embed" else 1e-9  # timm resizes the positions in fp32
        assert_equal(gradient, student.by_our_name(name).grad.view(gradient.shape), tolerance)
    if not loss.with_sinkhorn:
        assert_equal(found["next_centre"], torch.stack([loss.dino.center[0, 0], loss.ibot.center.value[0]]))
    counts = found["masked"].sum(2)
    assert (counts.amin(1) == 0).all()
    assert set(counts.amax(1).tolist()) <= {1, 2, 3, 4}


def distill_step(teacher, parallel):
    experiment = job({"name": "distill", "teacher": teacher}, parallel, 2)
    state = randomise(slots(experiment.task_model.model), 1)
    model = experiment.task_model.model
    model.centre.copy_(torch.tensor([[0.25], [-0.5]]))
    found = step_of(experiment.task_model, next(experiment.batches.between(1, 1)), 2)
    experiment.task_model.task.after_step(model, 1)
    return found | {"state": state, "centre": model.centre}


@pytest.mark.parametrize(
    ("processes", "parallel"), [(1, {}), pytest.param(4, {"grid": "2x2", "token_split": 2}, marks=slow)], ids=str
)
def test_distill_from_a_classifier_of_another_shape(ranks, tmp_path, processes, parallel):
    shape = {"img_size": 20, "patch_size": 5, "embed_dim": 18, "reg_tokens": 2, "num_classes": 4}
    teacher = timm_model(**shape)
    mean = (0.25, 0.5, 0.75)
    preprocessing = Preprocessing(mean=mean, std=(0.5,) * 3)
    path = saved(tmp_path / "teacher.safetensors", teacher, Architecture(**MODEL | shape), preprocessing, list("abcd"))
    found = ranks(processes, distill_step, path, parallel)[0]

    state = {name: tensor.requires_grad_() for name, tensor in found["state"].items()}
    student = VisionTransformer(**MODEL, num_classes=4).double()
    student.load_state_dict({name[9:]: tensor for name, tensor in state.items() if name.startswith("backbone.")})
    pixels = F.interpolate(found["inputs"] * 0.25 + 0.5, (20, 20), mode="bicubic", antialias=True)
    taught = teacher.forward_features((pixels - torch.tensor(np.reshape(mean, (3, 1, 1)))) / 0.5).detach()
    planes = F.interpolate(taught[:, 3:].mT.unflatten(2, (4, 4)), (3, 3), mode="bicubic", antialias=True)
    tokens = student.forward_features(found["inputs"])
    summaries = F.linear(tokens[:, 0], state["to_summary.weight"], state["to_summary.bias"])
    patches = F.linear(tokens[:, 1:], state["to_patches.weight"], state["to_patches.bias"])
    wanted = (teacher.forward_head(taught).detach() / 2).softmax(1)
    terms = {
        "summary": 1 - F.cosine_similarity(summaries, taught[:, 0] - 0.25).mean(),
        "patches": 1 - F.cosine_similarity(patches.mT, planes.flatten(2) + 0.5).mean(),
        "logits": 4 * F.kl_div((student.forward_head(tokens) / 2).log_softmax(1), wanted, reduction="batchmean"),
    }
    terms["loss"] = sum(terms.values())
    terms["loss"].backward()

    assert_equal(found["terms"], {name: term.detach() for name, term in terms.items()})
    assert_equal(found["centre"], torch.stack([taught[:, 0].mean(0), planes.mean((0, 2, 3))]))
    expected = {name: tensor.grad for name, tensor in state.items()}
    expected |= {f"backbone.{name}": parameter.grad for name, parameter in student.named_parameters()}
    assert_equal(found["gradients"], expected)
