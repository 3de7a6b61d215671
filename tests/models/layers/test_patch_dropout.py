import pytest
import torch

from tests.support.pool import on_grids
from tests.support.reference import assert_equal, assert_matches, batch, pair
from tests.support.variants import variant_pair
from vit2d.models import Grid
from vit2d.models.layers import PatchDropout
from vit2d.models.parallel import RngKey


class Keeping(torch.nn.Module):
    """Stands in for timm's PatchDropout, with given patches."""

    def __init__(self, kept, prefix, gives_indices):
        super().__init__()
        self.kept, self.prefix, self.gives_indices = kept, prefix, gives_indices

    def forward(self, x):
        patches = x[:, self.prefix :].gather(1, self.kept[..., None].expand(-1, -1, x.shape[2]))
        x = torch.cat([x[:, : self.prefix], patches], dim=1)
        return (x, self.kept) if self.gives_indices else x


@pytest.mark.parametrize("variant", [None, "registers", "dinov3"])
@on_grids("1x1", "2x2", slow=["4x1/2"])
def test_it_equals_timm_with_the_same_patches(grid, variant):
    options = {"patch_drop_rate": 0.4}
    reference, model = pair(grid, options) if variant is None else variant_pair(grid, variant, **options)
    for size in (5, 1):
        kept = model.patch_drop.kept_patches(size, 9, RngKey(3, 0))
        reference.patch_drop = Keeping(kept, reference.num_prefix_tokens, gives_indices=variant == "dinov3")
        assert_matches(grid, reference, model, size, step=3, first_sample=grid.batch_axis.span(size).start)


def test_each_sample_and_step_keeps_other_patches_and_all_are_as_likely():
    layer = PatchDropout(0.75, grid=Grid())
    first, second = (layer.kept_patches(2000, 17, RngKey(step, 0)) for step in (1, 2))
    assert first.shape == (2000, 4)
    assert (first.diff() > 0).all()
    assert (first != second).any(1).double().mean() > 0.99
    assert (first.flatten().bincount() / 2000).tolist() == pytest.approx([4 / 17] * 17, abs=0.04)


def test_evaluation_sees_every_patch():
    reference, model = pair(Grid(), {"patch_drop_rate": 0.5})
    images, _ = batch(3)
    assert_equal(model.eval()(images), reference(images))
