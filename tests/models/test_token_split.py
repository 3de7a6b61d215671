"""Rows that share their samples and split their tokens, and inputs of any size, against timm."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.counting import graphs, hidden_collectives, order_of_work, traced
from tests.support.pool import on_grids
from tests.support.reference import (
    AWKWARD,
    assert_equal,
    assert_matches,
    backward,
    batch,
    gradients,
    pair,
    timm_model,
    with_our_masks,
)
from tests.support.variants import VARIANTS, variant_pair
from vit2d import models
from vit2d.models import Grid, InputError, VisionTransformer2D, full_state_dict, load_weights
from vit2d.models.layers import sequence_parallel, team_size

SPLITS = ("4x1/4", "2x2/2")
MORE_SPLITS = ("2x1/2", "3x1/3", "4x1/2 native", "3x2/3", "4x2/4", "2x1/2 on 4")


@on_grids(*SPLITS, slow=MORE_SPLITS)
def test_any_number_of_heads_and_tokens_equals_timm(grid):
    """Ten tokens leave the last of four rows one, and five leave it none."""
    for heads, size, more in ((3, 3, {}), (1, 1, {"global_pool": "avg"}), (7, 2, {"embed_dim": 14, "img_size": 8})):
        reference, model = pair(grid, {"overlap": 2}, num_heads=heads, **more)
        assert_matches(grid, reference, model, size, model.architecture.sample_shape)


@pytest.mark.slow
@on_grids(*SPLITS)
def test_every_variant_and_pooling_equals_timm(grid):
    for name in VARIANTS:
        reference, model = variant_pair(grid, name)
        assert_matches(grid, reference, model, 2, model.architecture.sample_shape)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"memory": "saving", "overlap": 2}, {"recompute": True, "overlap": 1}], ids=str)
@on_grids("4x1/2", "2x2/2 native")
def test_the_memory_modes_with_drop_path(grid, options):
    for heads in (4, 3):
        reference, model = pair(grid, options, drop_path_rate=0.6, depth=3, embed_dim=12, num_heads=heads)
        for size in (7, 1):
            assert_matches(grid, reference, model, size, **with_our_masks(grid, reference, model, size))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "options"), [(False, {"memory": "saving"}), (False, {"recompute": True}), (True, {})], ids=str
)
@on_grids("2x1/2", timeout=900)
def test_a_block_with_its_swaps_is_one_graph(grid, kernels, options):
    reference, model = pair(grid, {"compile": True, "overlap": 2} | options, embed_dim=16, num_heads=4, reg_tokens=1)
    with graphs(1, kernels):
        assert_matches(grid, reference, model, 2)


@pytest.mark.slow
@on_grids("2x1/2")
@pytest.mark.core
def test_a_graph_break_just_before_the_swaps(grid):
    def breaking(heads, rows):
        torch._dynamo.graph_break()
        return 2

    reference, model = pair(grid, {"compile": True}, embed_dim=16, num_heads=4, depth=1, global_pool="avg")
    torch.compiler.reset()
    with patch.object(sequence_parallel, "team_size", breaking), torch.compiler.set_stance(force_backend="aot_eager"):
        assert_matches(grid, reference, model, 2)


@on_grids("2x2/2")
def test_features_the_inputs_gradient_and_gather(grid):
    reference, model = pair(grid)
    images, ours = (batch(2)[0].requires_grad_() for _ in range(2))
    wanted, found = (one.forward_intermediates(x, 2, norm=True) for one, x in ((reference, images), (model, ours)))
    assert_equal(found, wanted)
    for final, maps in (wanted, found):
        (final.sum() + maps[0].square().sum()).backward()
    assert_equal(ours.grad, images.grad)
    assert_equal(
        gradients(model, reached=True), {n: p.grad for n, p in reference.named_parameters() if "head" not in n}
    )


@on_grids("4x1/2")
def test_a_loss_over_all_shares_counts_once(grid):
    reference, model = pair(grid)
    images = batch(3)[0]
    for logits in (reference(images), grid.gather(model(grid.split(images)))):
        (logits @ logits.T).square().mean().backward()
    assert_equal(gradients(model), {name: parameter.grad for name, parameter in reference.named_parameters()})


@on_grids("4x1/4")
def test_a_rank_embeds_only_its_own_patches_of_a_clip(grid):
    sizes = AWKWARD | {"num_frames": 4, "tubelet_size": 2, "dtype": torch.float64}
    alone, model = VisionTransformer2D(grid=Grid(4, 1), **sizes), VisionTransformer2D(grid=grid, **sizes)
    embedded = []
    model.patch_embed.proj.register_forward_hook(lambda _, inputs, __: embedded.append(inputs[0].shape[1]))
    clips, labels = batch(1, (3, 4, 12, 12))
    wanted = alone.grid.gather(backward(alone.grid, alone, clips, labels))
    assert_equal(backward(grid, model, clips, labels), wanted)
    assert_equal(gradients(model), gradients(alone))
    assert grid.world.collect(embedded[0]) == [4, 5, 5, 4]


@on_grids("2x1/2")
def test_a_model_of_the_users_own_is_right_without_a_split(grid):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = VisionTransformer2D(grid=grid, dtype=torch.float64, **AWKWARD | {"num_classes": 0})
            self.block, self.drop = models.ViTBlock2D(15, 3, grid=grid), nn.Dropout(0.5)

        def forward(self, images):
            return self.drop(self.block(self.body.forward_features(images))[:, 0])

    outputs = grid.world.collect(grid.shard(Mine(), dtype=torch.float64)(batch(2)[0]).detach())
    assert torch.equal(*outputs)
    assert outputs[0].any()
    assert not outputs[0].all()


@on_grids("2x1/2 native")
@pytest.mark.core
def test_heads_travel_while_others_attend(grid):
    _, model = pair(grid, {"overlap": 2}, embed_dim=16, num_heads=4, global_pool="avg", depth=1)
    with traced() as trace:
        model(batch(1)[0]).sum().backward()
    assert hidden_collectives(order_of_work(trace))[0] >= 6


@on_grids("2x2/2")
def test_rows_of_a_share_must_get_the_same_samples(grid):
    with pytest.raises(InputError, match="must get the same samples"):
        pair(grid)[1](batch(2, seed=grid.token_axis.index)[0])


def test_teams_are_as_large_as_is_fair():
    assert [team_size(heads, 4) for heads in (1, 2, 3, 6, 7, 8)] == [1, 2, 1, 2, 4, 4]
    assert team_size(8, 16) == 8


def test_a_split_that_does_not_divide_the_rows():
    with pytest.raises(InputError, match=r"4 does not divide those of 6x1\. Choose from: 1, 2, 3, 6"):
        Grid(6, 1, token_split=4)


@on_grids("1x1", "2x2/2")
def test_inputs_of_any_size_in_whole_patches(grid):
    pairs = [pair(grid, dynamic_img_size=True, **more) for more in ({}, {"reg_tokens": 2, "no_embed_class": True})]
    for reference, model in [*pairs, variant_pair(grid, "dinov3", dynamic_img_size=True)]:
        for shape in ((3, 20, 8), (3, 12, 12), (3, 4, 4)):
            images, labels = batch(2, shape)
            reference.zero_grad(), model.zero_grad()
            F.cross_entropy(wanted := reference(images), labels).backward()
            # timm resizes positions in fp32, whatever the model's dtype.
            assert_equal(backward(grid, model, images, labels), wanted.detach(), 1e-6)
            if reference.pos_embed is not None:
                assert_equal(gradients(model)["pos_embed"], reference.pos_embed.grad, 1e-6)
        assert model.forward_intermediates(images, 1)[1][0].shape[2:] == (1, 1)


def test_sizes_that_a_model_does_not_take():
    fixed, dynamic = (VisionTransformer2D(**AWKWARD, dynamic_img_size=flag) for flag in (False, True))
    with pytest.raises(InputError, match="pass dynamic_img_size=True"):
        fixed(torch.zeros(1, 3, 16, 16))
    with pytest.raises(InputError, match="10x16 is not whole patches of 4"):
        dynamic(torch.zeros(1, 3, 10, 16))
    load_weights(dynamic, state := timm_model().float().state_dict())
    dynamic(torch.zeros(1, 3, 16, 16))
    assert_equal(full_state_dict(dynamic), state, 0)
