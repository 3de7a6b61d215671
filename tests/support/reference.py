"""timm in one process, as the independent reference."""

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import nn

from vit2d.models import VisionTransformer2D, load_weights
from vit2d.models.parallel import local, slots
from vit2d.models.weights import timm_names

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


def gradients(model, reached=False):
    """Whole and in timm's shapes, on every rank. One collective for all is far quicker on shared cores."""
    trained = [slot for slot in slots(model) if slot.parameter.requires_grad]
    trained = [slot for slot in trained if slot.parameter.grad is not None or not reached]
    pieces = [(slot.rows, slot.columns, local(slot.parameter.grad).cpu().numpy()) for slot in trained]
    everyones, whole = trained[0].grid.world.collect(pieces), {}
    for position, slot in enumerate(trained):
        stored = torch.full(slot.layout.stored_shape, torch.nan, dtype=slot.parameter.grad.dtype)
        for rows, columns, piece in (of_rank[position] for of_rank in everyones):
            place = stored[rows.start : rows.stop]
            place = place[:, columns] if slot.layout.by_columns else place
            piece = torch.from_numpy(piece).reshape(place.shape)
            if not place.isnan().all():  # another rank has a copy, which must agree
                torch.testing.assert_close(piece, place)
            place.copy_(piece)
        whole[slot.name] = slot.layout.from_stored(stored)
    return whole


def assert_equal(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_matches(grid, reference, model, size=7, shape=(3, 12, 12), **place):
    images, labels = batch(size, shape)
    reference.zero_grad()
    model.zero_grad()
    expected = reference(images)
    F.cross_entropy(expected, labels).backward()
    assert_equal(backward(grid, model, images, labels, **place), grid.split(expected.detach()))
    wanted = {name: p.grad for name, p in reference.named_parameters() if p.requires_grad}
    found = gradients(model)
    assert_equal(timm_names(model.architecture, found) if isinstance(model, VisionTransformer2D) else found, wanted)


def assert_close_in_norm(ours, theirs, share):
    """Each tensor against its own size, so that zeros cannot pass for a small one."""
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        error = (ours[name].double().cpu() - wanted).norm() / wanted.norm()
        assert error <= share, f"{name} is off by {error:.3g} of its norm"


class _Masked(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return x * self.mask


def with_our_masks(grid, reference, model, size):
    """Gives timm the drop-path masks of step 1, and returns the place at which our model draws them."""
    ones = torch.ones(size, 1, 1, dtype=torch.float64)
    for theirs, ours in zip(reference.blocks, model.blocks, strict=True):
        theirs.drop_path1 = _Masked(ours.drop_path1.forward(ones, (1, 0)))
        theirs.drop_path2 = _Masked(ours.drop_path2.forward(ones, (1, 0)))
    return {"step": 1, "first_sample": grid.batch_axis.span(size).start}
