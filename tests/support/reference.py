"""timm in one process, as the independent reference."""

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer

from vit2d.models import VisionTransformer2D, load_weights
from vit2d.models.parallel import slots

# No size divides by 2, 3 and 4 at once: 3 heads of width 5, a hidden width of 37, 7 classes.
AWKWARD = {
    "img_size": 12,
    "patch_size": 4,
    "embed_dim": 15,
    "depth": 2,
    "num_heads": 3,
    "mlp_ratio": 2.5,
    "num_classes": 7,
}


def randomised(model, seed=0, scale=0.3):
    """Every tensor random, so that no mix-up hides behind zeros and ones."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)
    return model


def timm_model(**arguments):
    return randomised(VisionTransformer(**AWKWARD | arguments).double())


def pair(grid, options=None, **arguments):
    """timm's model and ours with the same weights, in float64."""
    reference = timm_model(**arguments)
    model = VisionTransformer2D(grid=grid, dtype=torch.float64, **AWKWARD | arguments, **options or {})
    load_weights(model, reference.state_dict(), quiet=True)
    return reference, model


def batch(size, shape=(3, 12, 12), classes=7, seed=1):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(size, *shape, generator=generator, dtype=torch.float64)
    return images, torch.randint(classes, (size,), generator=generator)


def backward(grid, model, images, labels, **place):
    """The whole batch's mean gradient, also for unequal shares. Returns this row's logits."""
    logits = model(grid.split(images), **place)
    loss = F.cross_entropy(logits, grid.split(labels), reduction="sum")
    (loss * grid.batch_axis.size / len(images)).backward()
    return logits.detach()


def gradients(model):
    return {slot.name: slot.read(slot.parameter.grad) for slot in slots(model) if slot.parameter.requires_grad}


def assert_equal(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_matches(grid, reference, model, size=7):
    images, labels = batch(size)
    reference.zero_grad()
    model.zero_grad()
    expected = reference(images)
    F.cross_entropy(expected, labels).backward()
    assert_equal(backward(grid, model, images, labels), grid.split(expected.detach()))
    assert_equal(gradients(model), {name: p.grad for name, p in reference.named_parameters() if p.requires_grad})
