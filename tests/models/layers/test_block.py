"""A block calls its children, so that hooks fire and replacements count, and its shortcut changes nothing."""

from dataclasses import dataclass, fields

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.pool import on_grids
from tests.support.reference import assert_equal, assert_matches, pair, randomised
from tests.support.variants import other_values
from vit2d import models
from vit2d.models import BlockStyle, Grid, InputError
from vit2d.models.architecture import Clash, _variant
from vit2d.models.layers import folded_attention

CHILDREN = ["norm1", "attn", "attn.qkv", "attn.proj", "drop_path1", "norm2", "mlp", "mlp.fc1", "mlp.act", "mlp.fc2"]


def recording(model, index):
    seen = {}
    for name in CHILDREN:

        def record(layer, args, output, name=name):
            seen.setdefault(name, output.detach())

        model.blocks[index].get_submodule(name).register_forward_hook(record)
    return seen


@pytest.mark.parametrize("options", [{}, {"memory": "saving"}, {"compile": True}], ids=str)
@on_grids("1x1", "2x2")
def test_hooks_fire_in_every_block_and_see_what_the_docs_say(grid, options):
    reference, model = pair(grid, options)
    theirs, ours, in_last = recording(reference, 0), recording(model, 0), recording(model, 1)
    assert_matches(grid, reference, model)
    assert ours.keys() == in_last.keys() == set(CHILDREN)
    columns, theirs = grid.column_axis, {name: grid.split(output) for name, output in theirs.items()}
    for name in ("norm1", "norm2"):
        assert_equal(ours[name], theirs[name])
    for name in ("attn", "mlp", "mlp.fc1", "mlp.act"):
        assert_equal(ours[name], columns.part(theirs[name]))
    for name in ("attn.proj", "mlp.fc2"):
        assert_equal(columns.all_reduce_output(ours[name]), theirs[name])
    by_head = theirs["attn.qkv"].unflatten(-1, (3, 3, 5)).transpose(2, 3)
    assert_equal(ours["attn.qkv"], columns.part(by_head, dim=2).flatten(2))


@on_grids("1x1", "2x2")
def test_a_hook_can_change_a_childs_output(grid):
    reference, model = pair(grid)
    for network in (reference, model):
        for name in ("blocks.0.norm1", "blocks.1.attn.qkv", "blocks.1.mlp.fc1"):
            network.get_submodule(name).register_forward_hook(lambda layer, args, output: 2 * output)
    assert_matches(grid, reference, model)


class Shifted(models.LayerNorm2D):
    def forward(self, x):
        return super().forward(x) + self.weight[0]


class ShiftedInTimm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + self.weight


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"memory": "saving", "overlap": 2}], ids=str)
@on_grids("1x1", "2x2", "1x4")
def test_a_subclass_of_the_norm_is_used(grid, options):
    reference, model = pair(grid, options)
    for theirs, ours in zip(reference.blocks, model.blocks, strict=True):
        theirs.norm1.__class__, ours.norm1.__class__ = ShiftedInTimm, Shifted
    assert_matches(grid, reference, model)


@pytest.mark.parametrize("options", [{}, {"recompute": True}], ids=str)
@on_grids("1x1", "2x2")
def test_norms_can_be_replaced_by_ours_or_by_torchs(grid, options):
    reference, model = pair(grid, options)
    reference.blocks[0].norm1, model.blocks[0].norm1 = (randomised(nn.RMSNorm(15, 1e-6).double()) for _ in range(2))
    reference.blocks[1].norm2 = nn.LayerNorm(15, 0.5).double()
    model.blocks[1].norm2 = models.LayerNorm2D(15, 0.5, grid=grid)
    assert_matches(grid, reference, grid.shard(model, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(3, 15), (3, 2, 15)], ids=str)
@on_grids("2x2")
def test_a_norm_keeps_its_digits_far_from_zero(grid, shape):
    norm = grid.shard(models.LayerNorm2D(15, grid=grid))
    far_from_zero = 1e4 + torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = F.layer_norm(far_from_zero.double(), (15,), eps=1e-6).float()
    assert_equal(norm(grid.column_axis.part(far_from_zero)), grid.column_axis.part(expected), 5e-3)


def block_with(style, **arguments):
    grid = Grid()
    block = models.ViTBlock2D(16, 2, grid=grid, init_values=0.5, style=style, **arguments)
    return randomised(grid.shard(block, dtype=torch.float64))


@pytest.mark.parametrize("qkv_bias", [True, False])
@pytest.mark.parametrize("field", fields(BlockStyle), ids=lambda field: field.name)
def test_the_class_token_alone_is_the_same_under_every_option(field, qkv_bias):
    x = torch.randn(3, 5, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for value in other_values(field) or [2]:
        block = block_with(BlockStyle(**{field.name: value}), qkv_bias=qkv_bias)
        assert_equal(block(x, class_token_only=True), block(x)[:, :1])


def test_an_option_that_the_shortcut_does_not_know_turns_it_off(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(BlockStyle):
        causal: bool = _variant(False, None, Clash.REFUSED)

    monkeypatch.setattr(folded_attention, "BlockStyle", Later)
    assert block_with(Later()).attn.can_fold()
    assert not block_with(Later(causal=True)).attn.can_fold()


def test_a_style_is_checked():
    with pytest.raises(InputError, match="norm_layer must be one of layernorm, rmsnorm"):
        BlockStyle(norm_layer="batchnorm")


@pytest.mark.parametrize("options", [{"recompute": True}, {"compile": True}], ids=str)
def test_a_hook_on_the_block_itself_fires_once(options):
    grid = Grid()
    reference, model = pair(grid, options, depth=1)
    calls = []
    model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(torch.compiler.is_compiling()))
    with torch.compiler.set_stance(force_backend="eager"):
        assert_matches(grid, reference, model)
    torch.compiler.reset()
    assert calls == [False]
