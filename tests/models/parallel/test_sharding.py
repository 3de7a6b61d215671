"""Models of the user's own on the grid, and their FSDP groups."""

import os
import warnings
from collections import OrderedDict
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.pool import on_grids
from tests.support.reference import (
    AWKWARD,
    assert_equal,
    assert_matches,
    backward,
    batch,
    gradients,
    pair,
    randomised,
    timm_model,
)
from vit2d import models
from vit2d.models import Grid, InputError, VisionTransformer2D, full_state_dict, load_weights
from vit2d.models.parallel import fsdp_groups


class WithOwnHead(nn.Module):
    def __init__(self, body, dropout=0.0):
        super().__init__()
        self.body = body
        self.head = randomised(nn.Sequential(nn.Linear(15, 5), nn.Dropout(dropout), nn.Linear(5, 7)).double())

    def forward(self, images):
        return self.head(self.body(images))


@on_grids("2x2")
def test_an_ordinary_head_trains_and_clips(grid):
    reference, body = pair(grid, num_classes=0)
    reference, model = WithOwnHead(reference), grid.shard(WithOwnHead(body), dtype=torch.float64)
    assert_matches(grid, reference, model)
    norms = [torch.nn.utils.clip_grad_norm_(task_model.parameters(), 0.1) for task_model in (model, reference)]
    assert_equal(norms[0].full_tensor(), norms[1])


@on_grids("2x2")
def test_columns_draw_the_same_masks_for_ordinary_layers(grid):
    torch.manual_seed(grid.rank)
    noisy = grid.shard(WithOwnHead(pair(grid, num_classes=0)[1], dropout=0.5), dtype=torch.float64)
    logits = grid.world.collect(noisy(batch(4)[0]).detach())
    assert torch.equal(logits[0], logits[1])
    assert not torch.equal(logits[0], logits[2])


def with_batch_norm(grid, **options):
    body = VisionTransformer2D(grid=grid, **AWKWARD | {"num_classes": 0}, **options)
    head = nn.Sequential(nn.BatchNorm1d(15), nn.Linear(15, 7))
    return grid.shard(nn.Sequential(OrderedDict(backbone=body, head=head)), **options)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@on_grids("1x1", "2x2")
def test_a_model_loads_its_own_state_dict_with_buffers(grid, precision, tmp_path):
    model, images = with_batch_norm(grid, precision=precision), batch(8)[0].float()
    model(grid.split(images)).sum().backward()
    state = full_state_dict(model)
    if grid.rank == 0:
        assert state["head.0.num_batches_tracked"] == 1
        assert state["head.0.running_mean"].any()
        save_file(state, tmp_path / "own.safetensors")
    expected = grid.world.collect(model.eval()(images).detach())[0]  # each row has statistics of its own
    for source in (state, tmp_path / "own.safetensors"):
        twin = with_batch_norm(grid, seed=1, precision=precision)
        report = load_weights(twin, source, quiet=True)
        assert not report.missing
        assert not report.unused
        assert_equal(twin.eval()(images), expected, 0)


class Tied(nn.Module):
    """One matrix in two ordinary layers."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.first, self.second = (randomised(nn.Linear(7, 7).double(), seed) for seed in (1, 2))
        self.second.weight = self.first.weight

    def forward(self, images):
        return self.second(self.first(self.body(images)).tanh())


@pytest.mark.parametrize("memory", ["fast", "saving"])
@on_grids("1x1", "2x2", "1x4")
def test_tied_weights_stay_tied(grid, memory):
    reference, body = pair(grid, {"memory": memory})
    reference, model = Tied(reference), grid.shard(Tied(body), dtype=torch.float64, memory=memory)
    assert_matches(grid, reference, model)
    assert model.first.weight is model.second.weight
    state = full_state_dict(model)
    assert_equal(state, reference.state_dict() if grid.rank == 0 else {}, 0)
    assert not load_weights(model, {k: v for k, v in reference.state_dict().items() if k != "first.weight"}).missing


@on_grids("2x2")
def test_weights_tied_between_our_layers_stay_tied(grid):
    def stack(tie):
        layers = nn.Sequential(*(models.ViTMLP2D(6, grid=grid) for _ in range(2)))
        if tie:
            layers[1].fc1.weight = layers[0].fc1.weight
        return grid.shard(layers, dtype=torch.float64)

    tied, apart = stack(tie=True), stack(tie=False)
    load_weights(apart, full_state_dict(tied), quiet=True)
    for task_model in (tied, apart):
        task_model(torch.ones(2, 3, 3, dtype=torch.float64).cumsum(1)).square().sum().backward()
    expected = gradients(apart)
    expected["0.fc1.weight"] += expected.pop("1.fc1.weight")
    assert_equal(gradients(tied), expected, 1e-15)


@on_grids("2x2", "4x1")
def test_a_head_that_was_not_sharded_is_refused(grid):
    body = pair(grid, num_classes=0)[1]
    width = body(batch(1)[0]).shape[1]
    model = nn.Sequential(body, nn.Linear(width, 7, bias=False).double())
    with pytest.raises(InputError, match=r"1\.weight is not on the grid"):
        load_weights(model, full_state_dict(model))
    with pytest.raises(InputError, match=r"1\.weight of Sequential is not on the grid.*grid\.shard"):
        backward(grid, model, *batch(4))


class WithTeacher(nn.Module):
    def __init__(self, student):
        super().__init__()
        self.student, self.teacher = student, timm_model()

    def forward(self, images):
        with torch.no_grad():
            wanted = self.teacher(images)
        return self.student(images) - wanted


@on_grids("2x2")
def test_an_unsharded_module_that_does_not_train_is_no_error(grid):
    model = WithTeacher(pair(grid)[1])
    assert_equal(backward(grid, model, *batch(4)), torch.zeros(2, 7, dtype=torch.float64))


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"offload": True}], ids=str)
@on_grids("2x2 native", slow=["1x2 on 4 native"])
def test_blocks_share_fsdp_groups_under_the_native_transport(grid, options):
    reference, model = pair(grid, options, depth=7)
    assert [len(group.modules) for group in fsdp_groups(model)] == [1, 2, 2, 2, 1]
    for size in (7, 4):
        assert_matches(grid, reference, model, size)


@on_grids("2x2 native")
def test_blocks_that_share_an_fsdp_group_can_be_cut_off_or_called_alone(grid):
    reference, model = pair(grid, depth=7)
    images, _ = batch(4)
    alone = model.blocks[1](model.token_fuser(model.patch_embed(grid.split(images))))
    expected = reference.blocks[1](reference._pos_embed(reference.patch_embed(images)))
    assert_equal(alone, grid.column_axis.part(grid.split(expected)))
    reference.blocks, model.blocks = reference.blocks[:3], model.blocks[:3]
    for size in (7, 4):
        assert_matches(grid, reference, model, size)


def across_hosts(options):
    with patch("vit2d.models.parallel.mesh.network_identity", lambda: os.environ["RANK"]):
        grid = Grid(2, 2)
    reference, model = pair(grid, options, init_values=0.5)
    for size in (7, 4):
        assert_matches(grid, reference, model, size)
    return model.blocks[0].attn.fsdp_group is not model.blocks[0].mlp.fsdp_group


@pytest.mark.parametrize(
    ("options", "halved"),
    [({"overlap": 2}, True), ({"recompute": "selective"}, True), ({"recompute": True}, False)],
    ids=str,
)
def test_across_hosts_a_blocks_branches_are_fsdp_groups(ranks, options, halved):
    assert ranks(4, across_hosts, options) == [halved] * 4


@on_grids("2x2", "1x4")
def test_no_forward_is_replaced_and_no_attribute_is_hidden(grid):
    model, shadows = grid.shard(WithOwnHead(pair(grid, num_classes=0)[1]), dtype=torch.float64), []

    def look(*_):
        shadows.extend(vars(m).keys() & {"forward", *m._parameters} for m in model.modules())

    model.body.blocks[0].mlp.fc1.register_forward_hook(look)
    model(batch(2)[0])
    assert shadows
    assert not any(shadows)


@on_grids("2x2")
def test_a_users_own_checkpointing_of_blocks(grid):
    reference, model = pair(grid)
    images, labels = batch(4)
    x = model.token_fuser(model.patch_embed(grid.split(images)))
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    F.cross_entropy(model.head(model.norm(x[:, 0])), grid.split(labels)).backward()
    F.cross_entropy(reference(images), labels).backward()
    assert_equal(gradients(model), {name: p.grad for name, p in reference.named_parameters()})


class WithNamedOutputs(WithOwnHead):
    def forward(self, images):
        logits = super().forward(images)
        return {"halves": (logits[:, :3], logits[:, 3:])}


@on_grids("2x2")
def test_views_within_tuples_and_dicts_get_no_warning_from_fsdp(grid):
    model = grid.shard(WithNamedOutputs(pair(grid, num_classes=0)[1]), dtype=torch.float64)
    with warnings.catch_warnings(record=True, action="always") as caught:
        outputs = model(batch(2)[0])
    sum(half.sum() for half in outputs["halves"]).backward()
    assert not [warning for warning in caught if "FSDP2" in str(warning.message)]
