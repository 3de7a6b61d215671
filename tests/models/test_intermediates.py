"""`forward_intermediates` and `grid.gather`."""

import pytest
import torch

from tests.support.pool import on_grids
from tests.support.reference import assert_equal, batch, gradients, pair
from vit2d.models import Grid, InputError, load_weights


@on_grids("2x2", "2x2 native", slow=["1x3", "1x2 on 4", "4x1"])
def test_a_loss_on_all_rows_intermediates_equals_timms(grid):
    """Three samples, so that shares are unequal or empty. Under `native`, two blocks share a unit."""
    reference, model = pair(grid, depth=6, num_classes=0)
    images, _ = batch(3)

    def loss(final, intermediates, gather):
        (early, early_prefix), (late, _) = ([gather(part) for part in layer] for layer in intermediates)
        across_samples = early.flatten(1) @ late.flatten(1).T
        return across_samples.sin().sum() + early_prefix.square().sum() + gather(final).cos().sum()

    options = {"indices": [2, -1], "norm": True, "return_prefix_tokens": True}
    expected = loss(*reference.forward_intermediates(images, **options), gather=lambda x: x)
    found = loss(*model.forward_intermediates(grid.split(images), **options), gather=grid.gather)
    for value in (expected, found):
        value.backward()
    assert_equal(found, expected)
    assert_equal(gradients(model), {name: parameter.grad for name, parameter in reference.named_parameters()})
    assert torch.equal(grid.gather(grid.split(torch.arange(7))), torch.arange(7))


@on_grids("2x2")
def test_blocks_that_were_left_out_keep_no_old_weights(grid):
    reference, model = pair(grid, depth=3)
    images, _ = batch(2)
    options = {"indices": [0], "stop_early": True, "intermediates_only": True, "output_fmt": "NLC"}
    with torch.no_grad():
        found = model.forward_intermediates(grid.split(images), **options)
        assert_equal(found, [grid.split(one) for one in reference.forward_intermediates(images, **options)])
        for parameter in reference.parameters():
            parameter.mul_(0.5)
        load_weights(model, reference.state_dict(), quiet=True)
        assert_equal(model(grid.split(images)), grid.split(reference(images)))


@pytest.mark.parametrize("indices", [None, 1, 2, [-2]])
def test_indices_mean_what_they_do_in_timm(indices):
    reference, model = pair(Grid(), global_pool="avg")
    images, _ = batch(2)
    assert_equal(model.forward_intermediates(images, indices), reference.forward_intermediates(images, indices))
    with pytest.raises(InputError, match="has 2 blocks"):
        model.forward_intermediates(images, 3)
