"""A live comparison with ColossalAI 0.5.0's own 2D layers."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.processes import COLOSSALAI_FOLDER, on_ranks
from tests.support.reference import assert_equal, batch, gradients, pair
from vit2d.models import Grid


def compare():
    from tests.support import colossalai_vit

    colossalai_vit.launch(4)
    grid = Grid(2, 2)
    reference, ours = pair(grid, embed_dim=16, num_heads=4, mlp_ratio=4, num_classes=8)
    theirs = colossalai_vit.ColossalViT(ours.architecture, reference.state_dict())
    images, labels = batch(8, classes=8)

    logits, expected = ours(grid.split(images)), theirs(images)
    assert_equal(logits, expected)
    F.cross_entropy(logits, grid.split(labels)).backward()
    theirs.loss(expected, labels).backward()
    with torch.no_grad():  # its state_dict is the way to gather its shards
        for parameter in theirs.parameters():
            parameter.copy_(parameter.grad)
    found, wanted = theirs.from_timm(gradients(ours)), theirs.state_dict()
    if grid.rank == 0:
        assert_equal(dict(found), dict(wanted))


@pytest.mark.slow
@pytest.mark.skipif(not COLOSSALAI_FOLDER.exists(), reason="./launch.sh test installs ColossalAI")
def test_logits_and_gradients_equal_colossalais_on_2x2():
    on_ranks(4, compare, with_colossalai=True)
