"""oneDNN's matrix products."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.reference import AWKWARD, assert_equal, backward, batch, gradients, timm_model
from vit2d.models import VisionTransformer2D, load_weights
from vit2d.models.parallel.cpu import products


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize("memory", ["fast", "saving"])
def test_onednns_products_equal_timm_and_are_not_repeated(monkeypatch, memory):
    multiply, calls = products._times_transposed, []
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "_WORTH_A_ONEDNN_CALL", 1)
    monkeypatch.setattr(products, "_times_transposed", lambda *tensors: calls.append(1) or multiply(*tensors))
    reference, model = timm_model().float(), VisionTransformer2D(memory=memory, **AWKWARD)
    load_weights(model, reference.state_dict(), quiet=True)
    images, labels = batch(5)
    expected = reference(images.float())
    F.cross_entropy(expected, labels).backward()
    assert_equal(backward(model.grid, model, images, labels), expected.detach(), 1e-5)
    assert_equal(gradients(model), {name: p.grad for name, p in reference.named_parameters()}, 1e-5)
    assert len(calls) == 2 + 3 * 7  # the patch embedding, and seven layers with two gradients each
