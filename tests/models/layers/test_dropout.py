"""Masks: the same on every grid and under recomputation, and few shapes for attention."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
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
    with_our_masks,
)
from vit2d import models
from vit2d.models import Grid, InputError, VisionTransformer2D
from vit2d.models.parallel import RngKey, slots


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
    saving = {"memory": "saving"}
    for options in ({"recompute": True}, {"recompute": "selective"}, saving, saving | {"recompute": True}):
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


def dropping_model(grid, **options):
    options = {"drop_path_rate": 0.5, "drop_path_uniform": True} | options
    return VisionTransformer2D(grid=grid, dtype=torch.float64, **AWKWARD | options)


def micro_batch(grid, total, first=0):
    return grid.at(RngKey(3, first + grid.batch_axis.span(total).start), 0, grid.shares_of(total))


@pytest.mark.parametrize("rates", [{}, {"drop_path_rate": 0.0, "drop_rate": 0.5}], ids=str)
def test_each_call_in_a_micro_batch_draws_its_own_masks_and_a_rerun_repeats_them(rates):
    grid = Grid(device="cpu")
    model = dropping_model(grid, **rates)
    images = batch(6)[0]
    with micro_batch(grid, 6), torch.no_grad():
        outputs = [model(images) for _ in range(3)]
    with micro_batch(grid, 6):
        assert_equal([model(images) for _ in range(3)], outputs, 1e-12)
    assert_equal(outputs[0], model(images, step=3, first_sample=0), 1e-12)
    assert len({output.sum().item() for output in outputs}) == 3


def gradients_of_two_views(grid, call=lambda model, view: model(view), **options):
    model = dropping_model(grid, **options)
    views = [grid.split(batch(7, seed=seed)[0]).clone().requires_grad_() for seed in (1, 2)]
    with micro_batch(grid, 7):
        loss = grid.mean((call(model, views[0]) * call(model, views[1])).sum(1))
    loss.backward()
    return gradients(model)


def gradients_of_two_views_on(rows, cols):
    return gradients_of_two_views(Grid(rows, cols), recompute=True)


def test_two_views_get_the_same_masks_on_every_grid(ranks):
    assert_equal(ranks(4, gradients_of_two_views_on, 2, 2)[0], gradients_of_two_views(Grid(device="cpu")))


def test_a_users_checkpointing_repeats_each_calls_masks_or_is_refused():
    grid = Grid(device="cpu")
    expected = gradients_of_two_views(grid)
    for reentrant in (False, True):
        assert_equal(gradients_of_two_views(grid, partial(checkpoint, use_reentrant=reentrant)), expected)
    with pytest.raises(InputError, match="ran 2 times in this micro-batch"):
        gradients_of_two_views(grid, partial(checkpoint, lambda model, view: model(2 * view), use_reentrant=False))


@on_grids("2x2")
def test_joined_views_are_refused_on_several_rows(grid):
    views = grid.split(batch(4)[0]).repeat(2, 1, 1, 1)
    with micro_batch(grid, 4):
        with pytest.raises(InputError, match=r"batch of 4 where this row has 2 samples.*once per view"):
            dropping_model(grid)(views)
        assert len(dropping_model(grid).eval()(views)) == 4
        assert len(dropping_model(grid, drop_path_rate=0.0, drop_rate=0.5)(views)) == 4


def test_joined_views_are_refused_on_one_process_only_under_accumulation():
    grid = Grid(device="cpu")
    model = dropping_model(grid)
    views = batch(4)[0]
    with micro_batch(grid, 2):
        assert len(model(views)) == 4
        with pytest.raises(InputError, match="once per view"), grid.batch_incomplete():
            model(views)
    with pytest.raises(InputError, match="once per view"), micro_batch(grid, 2, first=2):
        model(views)
