"""Masks: the same on every grid and under recomputation, and few shapes for attention."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.support.pool import on_grids
from tests.support.reference import (
    AWKWARD,
    assert_equal,
    assert_matches,
    backward,
    batch,
    gradients,
    pair,
    with_our_masks,
)
from vit2d import models
from vit2d.models import Grid, VisionTransformer2D
from vit2d.models.parallel import slots


def seeded_pass(grid, **options):
    model = VisionTransformer2D(grid=grid, dtype=torch.float64, seed=3, **AWKWARD | {"img_size": 40} | options)
    start = {slot.name: slot.read() for slot in slots(model)}
    backward(grid, model, *batch(12, (3, 40, 40)))
    return start, gradients(model)


def seeded_pass_on(rows, cols, options):
    return seeded_pass(Grid(rows, cols), **options)


@pytest.mark.parametrize(("rows", "cols"), [(2, 2), (3, 1), (1, 3)])
def test_one_seed_gives_the_same_weights_and_masks_on_every_grid(ranks, rows, cols):
    options = {"drop_path_rate": 0.5, "depth": 3}
    start, expected = seeded_pass(Grid(), **options)
    weights, found = ranks(rows * cols, seeded_pass_on, rows, cols, options)[0]
    assert_equal(weights, start, 0)
    assert_equal(found, expected)
    assert not torch.allclose(seeded_pass(Grid(), depth=3)[1]["pos_embed"], expected["pos_embed"])


@pytest.mark.parametrize("overlap", [1, 2])
@pytest.mark.slow
@on_grids("2x2")
def test_recomputation_repeats_the_masks(grid, overlap):
    rates = {"drop_rate": 0.5, "attn_drop_rate": 0.5, "drop_path_rate": 0.5, "overlap": overlap}
    _, expected = seeded_pass(grid, **rates)
    for options in ({"recompute": True}, {"memory": "saving"}, {"memory": "saving", "recompute": True}):
        assert_equal(seeded_pass(grid, **rates, **options)[1], expected, 1e-12)


@on_grids("1x4")
def test_the_parts_of_a_branch_get_masks_of_their_own(grid):
    mlp, masks = grid.shard(models.ViTMLP2D(16, grid=grid, drop_rate=0.5), overlap=2), []
    mlp.drop1.register_forward_hook(lambda layer, args, output: masks.append(output == 0))
    mlp(torch.randn(4, 5, 4), (1, 0))
    assert len(masks) == 2
    assert not torch.equal(*masks)


@pytest.mark.parametrize("size", [7, 24])
@on_grids("1x1", "2x2 native")
def test_skipping_dropped_samples_equals_timm_with_the_same_masks(grid, size):
    reference, model = pair(grid, {"overlap": 2}, depth=3, drop_path_rate=0.6)
    assert_matches(grid, reference, model, size, **with_our_masks(grid, reference, model, size))


def test_drop_path_keeps_the_mean():
    masks = models.DropPath(0.6, grid=Grid())(torch.ones(20000, 1))
    assert masks.mean() == pytest.approx(1, abs=0.03)
    assert (masks == 0).float().mean() == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize(("uniform", "rates"), [(False, [0, 0.3, 0.6]), (True, [0.6] * 3)])
def test_the_rate_rises_with_depth_unless_uniform(uniform, rates):
    model = VisionTransformer2D(**AWKWARD | {"depth": 3}, drop_path_rate=0.6, drop_path_uniform=uniform)
    assert [block.drop_path2.drop_prob for block in model.blocks] == pytest.approx(rates)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [1, 3])
@on_grids("1x2 on 4")
def test_attention_sees_a_handful_of_shapes_and_skips_most_dropped_samples(grid, overlap):
    model = VisionTransformer2D(grid=grid, overlap=overlap, drop_path_rate=0.9, **AWKWARD | {"depth": 8})
    spying = patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)
    with spying as attention, torch.no_grad():
        for _ in range(6):
            model(torch.zeros(50, 3, 12, 12))
    sizes = [len(call.args[0]) for call in attention.call_args_list]
    assert 2 < len(set(sizes)) <= 5
    assert sum(sizes) < 0.85 * 6 * 7 * 50
