"""The DPT decoder against transformers', and Dice against MONAI's, in float64."""

import re

import pytest
import torch
import torch.nn.functional as F
from timm.models import VisionTransformer

from tests.engine.tasks.test_references import step_and_validation
from tests.support.dense import import_monai, job, run_job, write_scenes
from tests.support.reference import assert_equal
from tests.support.runs import cli, train, without_pictures
from tests.support.tasks import MODEL, settings
from vit2d.engine.config import load_config
from vit2d.engine.training.setup import prepare
from vit2d.models import full_state_dict, load_model
from vit2d.models.parallel import named_by, slots

slow = pytest.mark.slow
WIDTH = 6
# From our names to those of transformers' neck and head.
NAMES = {
    r"projections\.(\d)": r"neck.reassemble_stage.layers.\1.projection",
    r"resizers\.(\d)": r"neck.reassemble_stage.layers.\1.resize",
    r"convs": "neck.convs",
    r"fusions\.(\d)\.skip\.conv": r"neck.fusion_stage.layers.\1.residual_layer1.convolution",
    r"fusions\.(\d)\.residual\.conv": r"neck.fusion_stage.layers.\1.residual_layer2.convolution",
    r"fusions": "neck.fusion_stage.layers",
    r"conv\b": "head.head.0",
    r"pred": "head.head.4",
}


def transformers_dpt(state):
    """Returns the decoder, and its parameters by our names."""
    from transformers import DPTConfig
    from transformers.models.dpt.modeling_dpt import DPTNeck, DPTSemanticSegmentationHead

    sizes = {"hidden_size": 15, "neck_hidden_sizes": [WIDTH] * 4, "fusion_hidden_size": WIDTH, "num_labels": 5}
    config = DPTConfig(**sizes, readout_type="ignore", semantic_classifier_dropout=0.0)
    decoder = torch.nn.ModuleDict({"neck": DPTNeck(config), "head": DPTSemanticSegmentationHead(config)}).double()
    decoder["head"].head[1] = torch.nn.Identity()
    parameters = {}
    for name, tensor in state.items():
        pattern = next((pattern for pattern in NAMES if re.match(rf"decoder\.{pattern}", name)), None)
        if pattern is not None:
            parameters[name] = decoder.get_parameter(re.sub(rf"decoder\.{pattern}", NAMES[pattern], name))
            parameters[name].data.view(tensor.shape).copy_(tensor)
    return decoder, parameters


@pytest.mark.parametrize(
    ("processes", "parallel", "size"),
    [
        (1, {}, (12, 16)),
        (4, {"grid": "2x2"}, (12, 16)),
        (4, {"grid": "2x2", "token_split": 2}, (20, 12)),
        pytest.param(4, {"grid": "2x2", "token_split": 2, "transport": "native"}, (16, 16), marks=slow),
        pytest.param(4, {"grid": "4x1", "token_split": 4}, (12, 8), marks=slow),
        pytest.param(4, {"grid": "4x1", "token_split": 1, "memory": "saving"}, (12, 8), marks=slow),
    ],
    ids=str,
)
def test_dpt_with_dice(ranks, processes, parallel, size):
    """Seven samples in three micro-batches. An odd number of patches makes DPT resize its levels."""
    shape = MODEL | {"img_size": size, "depth": 4}
    given = settings("segmentation", size=size, decoder="dpt", dpt_width=WIDTH, dice_weight=0.5)
    given["model"] = {"name": "vit_micro_2d_patch4_8", **shape, "arguments": {"dtype": torch.float64}}
    found = ranks(processes, step_and_validation, given | {"train": {"batch_size": 7}, "parallel": parallel})[0]

    state = found["state"]
    body = VisionTransformer(**shape, num_classes=0).double()
    body.load_state_dict({name[9:]: tensor for name, tensor in state.items() if name.startswith("backbone.")})
    decoder, parameters = transformers_dpt(state)
    parameters |= {name: tensor.requires_grad_() for name, tensor in state.items() if "decoder.norms" in name}
    parameters |= {f"backbone.{name}": p for name, p in body.named_parameters() if not name.startswith("norm.")}
    levels = [
        F.layer_norm(tokens, (15,), state[f"decoder.norms.{n}.weight"], state[f"decoder.norms.{n}.bias"], 1e-6)
        for n, tokens in enumerate(body.forward_intermediates(found["inputs"], output_fmt="NLC")[1])
    ]
    with_class_token = [F.pad(level, (0, 0, 1, 0)) for level in levels]
    logits = decoder["head"](decoder["neck"](with_class_token, size[0] // 4, size[1] // 4))
    logits = F.interpolate(logits, size, mode="bilinear")
    masks = found["targets"]["mask"].long()
    one_hot = F.one_hot(masks.clamp(min=0), 5).movedim(-1, 1)
    dice = import_monai().losses.MaskedDiceLoss(batch=True)(logits.softmax(1), one_hot, (masks >= 0)[:, None])
    loss = F.cross_entropy(logits, masks, ignore_index=-1) + 0.5 * dice
    loss.backward()

    assert_equal(found["loss"], loss.detach())
    assert_equal(found["gradients"], {name: p.grad.view(state[name].shape) for name, p in parameters.items()})


@slow
def test_a_dpt_run_loads_and_exports_whole(tmp_path, capsys):
    given = settings("segmentation", decoder="dpt")
    run = train(tmp_path / "run", "train.max_steps=2 model.img_size=12 model.depth=4", **given)
    trained = run.experiment.task_model.model.eval()
    images = torch.randn(2, 3, 12, 12)
    torch.testing.assert_close(load_model(tmp_path / "run", quiet=True)[0].eval()(images), trained(images))
    assert cli(capsys, "export", tmp_path / "run", tmp_path / "model.onnx")[0] == 0  # which compares their outputs


@without_pictures()
def test_dpt_from_the_weights_gets_its_own_recipe_and_rates(tmp_path):
    write_scenes(tmp_path)
    run_job(job(tmp_path, {"name": "segmentation", "decoder": "dpt"}, {"depth": 4}))
    given = job(tmp_path) | {
        "model": {"weights": tmp_path / "run"},
        "data.classes": list("abc"),
        "output": tmp_path / "b",
    }
    experiment = prepare(load_config(None, given=given | {"train.batch_size": 16}))
    assert (experiment.config.optimizer.head_lr, experiment.config.train.clip_grad_norm) == (1e-3, 1)
    model = experiment.task_model.model
    fast = named_by(slots(model), list(experiment.task_model.task.rate_factors(1)))
    assert len(fast) == 2 * (4 + 1)  # the weights and biases of the projections and of the last layer


@pytest.mark.parametrize(("processes", "width", "channels"), [(1, 5, [0, 1, 2]), (4, 5, [0, 1, 2]), (4, 2, [0, 1, 0])])
def test_dpt_starts_as_a_linear_head_with_a_channel_for_each_class(ranks, tmp_path, processes, width, channels):
    write_scenes(tmp_path)
    given = job(tmp_path, {"name": "segmentation", "decoder": "dpt", "dpt_width": width}, {"depth": 4})
    state, logits, of_negated = ranks(processes, start_of_dpt, given)[0]
    assert torch.equal(state["decoder.conv.weight"], torch.nn.init.dirac_(torch.empty(width, width, 3, 3)))
    assert torch.equal(state["decoder.pred.weight"], torch.eye(width)[channels])
    assert logits.abs().max() > 1e-3
    torch.testing.assert_close(of_negated, -logits)


def start_of_dpt(given):
    """Returns the first weights, and the logits before and after the projections are negated."""
    model = prepare(load_config(None, given=given)).task_model.model.eval()
    state = full_state_dict(model)
    images = torch.randn(2, *model.backbone.architecture.sample_shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        logits = model(images)
        for slot in named_by(slots(model), ["decoder.projections"]):
            slot.write(-slot.read())
        return state, logits, model(images)
