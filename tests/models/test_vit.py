"""Logits, gradients and optimizer steps against timm in float64, on real gloo processes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from timm.optim import Lamb
from torch import nn

from tests.support.pool import on_grids
from tests.support.reference import (
    AWKWARD,
    assert_close_in_norm,
    assert_equal,
    assert_matches,
    backward,
    batch,
    gradients,
    pair,
    timm_model,
)
from vit2d import models
from vit2d.models import Grid, InputError, VisionTransformer2D, full_state_dict, load_weights
from vit2d.models.parallel import local, slots

every_grid = on_grids("1x1", "2x2", "1x4", "2x2 native", slow=["1x2 on 4 native", "4x1", "1x2 on 4", "2x3", "2x2 on 8"])
OPTIONS = {
    "saving": {"memory": "saving"},
    "recomputing": {"recompute": True},
    "saving and recomputing": {"memory": "saving", "recompute": True},
    "mixed recomputation": {"memory": "saving", "recompute": {"full": 1, "selective": 1}},
    "offloading": {"offload": True},
}


class HandBuilt(nn.Module):
    """Uses every public layer, the norms standing alone in the first block."""

    def __init__(self, grid):
        super().__init__()
        self.patch_embed = models.ViTPatchEmbedding2D(12, 4, 3, 15, grid=grid)
        self.fuser = models.ViTTokenFuser2D(9, 15, grid=grid)
        first = nn.ModuleDict(
            {
                "norm1": models.LayerNorm2D(15, grid=grid),
                "attn": models.ViTSelfAttention2D(15, 3, grid=grid),
                "norm2": models.LayerNorm2D(15, grid=grid),
                "mlp": models.ViTMLP2D(15, 2.5, grid=grid),
            }
        )
        self.blocks = nn.ModuleList([first, models.ViTBlock2D(15, 3, 2.5, grid=grid)])
        self.drop_path = models.DropPath(0.0, grid=grid)
        self.norm = models.LayerNorm2D(15, grid=grid)
        self.head = models.ViTHead2D(15, 7, grid=grid)

    def forward(self, images):
        x, first = self.fuser(self.patch_embed(images)), self.blocks[0]
        x = x + self.drop_path(first["attn"](first["norm1"](x)))
        x = x + self.drop_path(first["mlp"](first["norm2"](x)))
        return self.head(self.norm(self.blocks[1](x))[:, 0])


@every_grid
@pytest.mark.core
def test_logits_and_gradients_with_even_uneven_and_empty_shares(grid):
    reference, model = pair(grid)
    for size in (8, 7, 1):
        assert_matches(grid, reference, model, size)


@every_grid
def test_evaluation_features_and_the_state_dict(grid):
    reference, model = pair(grid)
    model.eval()
    with torch.no_grad():
        for size in (1, 3, 5):
            images, _ = batch(size)
            assert_equal(model(grid.split(images)), grid.split(reference(images)))
        assert_equal(model.forward_features(grid.split(images)), grid.split(reference.forward_features(images)))
    assert_equal(full_state_dict(model), reference.state_dict() if grid.rank == 0 else {}, 0)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@every_grid
@pytest.mark.core
def test_ways_to_hold_the_model(grid, options):
    assert_matches(grid, *pair(grid, options))


@every_grid
def test_the_variants_of_the_architecture(grid):
    family = {"global_pool": "avg", "init_values": 0.1, "pre_norm": True, "qkv_bias": False, "act_layer": "quick_gelu"}
    assert_matches(grid, *pair(grid, **family))


@every_grid
def test_a_model_narrower_than_the_grid(grid):
    assert_matches(grid, *pair(grid, embed_dim=2, num_heads=1, num_classes=7, mlp_ratio=0.5), size=3)


@every_grid
def test_a_model_built_by_hand(grid):
    reference, by_hand = timm_model(), grid.shard(HandBuilt(grid), dtype=torch.float64)
    load_weights(by_hand, reference.state_dict(), quiet=True)
    assert_matches(grid, reference, by_hand)


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3),
    "lamb": lambda parameters: Lamb(parameters, lr=0.01, eps=1e-3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_grids("1x1", "2x2", slow=["1x4", "4x1"])
def test_a_users_loop_with_accumulation_and_clipping(grid, name):
    assert_a_users_loop_equals_timm(grid, name)


@on_grids(slow=["1x2 on 4 native", "2x4"])
def test_a_users_loop_with_replicas_and_with_empty_shards(grid):
    assert_a_users_loop_equals_timm(grid, "lamb")  # which takes each tensor's norm, beside all that AdamW does


def assert_a_users_loop_equals_timm(grid, name):
    reference, model = pair(grid)
    model(grid.split(batch(8)[0]))  # a pass with no backward must not hand the optimizer gathered copies
    ours, theirs = OPTIMIZERS[name](model.parameters()), OPTIMIZERS[name](reference.parameters())
    for step in range(2):
        for micro_batch in range(2):
            images, labels = batch(8, seed=2 * step + micro_batch)
            F.cross_entropy(reference(images), labels, label_smoothing=0.1).backward()
            F.cross_entropy(model(grid.split(images)), grid.split(labels), label_smoothing=0.1).backward()
        model(grid.split(images))  # nor may the next step see the weights that this one gathers
        for network, optimizer in ((reference, theirs), (model, ours)):
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    assert_equal({slot.name: slot.read() for slot in slots(model)}, reference.state_dict())


@on_grids("2x2")
def test_the_gradient_of_the_input(grid):
    reference, model = pair(grid)
    images, _ = batch(4)
    ours, theirs = grid.split(images).clone().requires_grad_(), images.clone().requires_grad_()
    model(ours).sum().backward()
    reference(theirs).sum().backward()
    assert_equal(ours.grad, grid.split(theirs.grad))


@on_grids("2x2")
def test_zero_logits_give_the_log_of_the_class_count(grid):
    reference, model = pair(grid)
    images, labels = batch(4)
    zeroed = reference.state_dict() | {"head.weight": torch.zeros(7, 15), "head.bias": torch.zeros(7)}
    load_weights(model, zeroed, quiet=True)
    loss = F.cross_entropy(model(grid.split(images)), grid.split(labels))
    assert loss.item() == pytest.approx(math.log(7), abs=1e-12)


@pytest.mark.parametrize(("precision", "share"), [("bf16", 0.1), ("fp16", 0.02)])
@pytest.mark.parametrize("options", [{}, {"memory": "saving", "overlap": 2}, {"recompute": True}], ids=str)
@on_grids("2x2 native", slow=["1x4"])
def test_mixed_precision(grid, precision, share, options):
    reference, model = timm_model(), VisionTransformer2D(grid=grid, precision=precision, **options, **AWKWARD)
    load_weights(model, reference.state_dict(), quiet=True)
    images, labels = batch(4)
    F.cross_entropy(reference(images), labels).backward()
    assert_equal(backward(grid, model, images, labels).double(), grid.split(reference(images)).detach(), share)
    assert_close_in_norm(gradients(model), {name: p.grad for name, p in reference.named_parameters()}, share)
    assert {p.dtype for p in model.parameters()} == {p.grad.dtype for p in model.parameters()} == {torch.float32}


def test_initial_weights_follow_timms_distributions():
    arguments = {"embed_dim": 128, "num_heads": 4, "depth": 1, "num_classes": 100}
    ours = full_state_dict(VisionTransformer2D(**arguments))
    for name, theirs in type(timm_model())(**arguments).state_dict().items():
        assert ours[name].std() == pytest.approx(theirs.std(), rel=0.25), name
        assert ours[name].mean() == pytest.approx(theirs.mean().item(), abs=0.01), name


def test_one_process_is_a_plain_module():
    _, model = pair(Grid())
    images, _ = batch(2)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        expected = model(images)
        local(next(model.parameters())).zero_()
    assert_equal(twin(images), expected, 0)


def test_misuse_is_named():
    with pytest.raises(InputError, match=r"grid\.shard"):
        HandBuilt(Grid())(batch(1)[0])
    with pytest.raises(InputError, match=r"takes samples of shape \(3, 12, 12\)"):
        pair(Grid())[1](torch.zeros(1, 3, 8, 8))
    with pytest.raises(InputError, match="needs 4 processes"):
        Grid(2, 2)
    with pytest.raises(InputError, match="Did you mean 'init_values'"):
        VisionTransformer2D(init_value=1.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid(transport="nccl"), "transport must be auto, native or direct"),
        (lambda: VisionTransformer2D(overlap=0, **AWKWARD), "overlap must be auto or a whole number"),
        (lambda: VisionTransformer2D(compile="yes", **AWKWARD), "compile must be True, False or auto"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


@on_grids("1x1", "2x2")
def test_a_first_pass_in_inference_mode(grid):
    reference, model = pair(grid)
    with torch.inference_mode():
        model(grid.split(batch(4)[0]))
    assert_matches(grid, reference, model)


@on_grids("1x1", "2x2")
def test_recasting_and_a_state_dict_that_only_rank_0_has(grid):
    reference, model = pair(grid)
    other = VisionTransformer2D(grid=grid, **AWKWARD).double()
    load_weights(other, full_state_dict(model), quiet=True)
    assert_matches(grid, reference, other)


@pytest.mark.slow
@on_grids("1x1", "2x2")
def test_a_users_own_compilation_of_the_whole_model(grid):
    reference, model = pair(grid, depth=1)
    model.compile(backend="eager")
    assert_matches(grid, reference, model)
    torch.compiler.reset()


def test_weight_decay_spares_what_timm_spares():
    reference, model = pair(Grid(), init_values=0.1)
    spared = {name for name, p in reference.named_parameters() if p.ndim == 1} | {"cls_token", "pos_embed"}
    assert {name.removeprefix("token_fuser.") for name in model.no_weight_decay()} == spared
