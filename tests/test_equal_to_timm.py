"""Logits, gradients and optimizer steps against timm in float64, on real gloo processes."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from timm.optim import Lamb
from torch import nn

from tests.support.processes import on_ranks
from tests.support.reference import (
    AWKWARD,
    assert_equal,
    assert_matches,
    backward,
    batch,
    gradients,
    pair,
    randomised,
    timm_model,
)
from vit2d import models
from vit2d.models import Grid, InputError, VisionTransformer2D, full_state_dict, load_weights
from vit2d.models.parallel import local, slots
from vit2d.models.parallel.cpu import products

GRIDS = [(1, 1, 1), (4, 2, 2), (4, 1, 4), (4, 4, 1), (6, 2, 3), (4, 1, 2), (8, 2, 2)]
every_grid = pytest.mark.parametrize(("processes", "rows", "cols"), GRIDS)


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


def check_passes(rows, cols):
    grid = Grid(rows, cols)
    reference, model = pair(grid)
    for size in (8, 7, 1):
        assert_matches(grid, reference, model, size)
    model.eval()
    with torch.no_grad():
        for size in (1, 3, 5):
            images, _ = batch(size)
            assert_equal(model(grid.split(images)), grid.split(reference(images)))
        assert_equal(model.forward_features(grid.split(images)), grid.split(reference.forward_features(images)))
    state = full_state_dict(model)
    assert_equal(state, reference.state_dict() if grid.rank == 0 else {}, 0)

    for options in (
        {"memory": "saving"},
        {"recompute": True},
        {"memory": "saving", "recompute": True},
        {"offload": True},
    ):
        assert_matches(grid, *pair(grid, options))
    family = {"global_pool": "avg", "init_values": 0.1, "pre_norm": True, "qkv_bias": False, "act_layer": "quick_gelu"}
    assert_matches(grid, *pair(grid, **family))
    assert_matches(grid, *pair(grid, embed_dim=2, num_heads=1, num_classes=7, mlp_ratio=0.5), size=3)

    by_hand = grid.shard(HandBuilt(grid), dtype=torch.float64)
    load_weights(by_hand, reference.state_dict(), quiet=True)
    assert_matches(grid, reference, by_hand)


@every_grid
def test_logits_and_gradients(processes, rows, cols):
    on_ranks(processes, check_passes, rows, cols)


def check_training(rows, cols):
    grid = Grid(rows, cols)
    optimizers = [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
        lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3),
        lambda parameters: Lamb(parameters, lr=0.01, eps=1e-3),
    ]
    for make in optimizers:
        reference, model = pair(grid)
        model(grid.split(batch(8)[0]))  # a pass with no backward must not hand the optimizer gathered copies
        ours, theirs = make(model.parameters()), make(reference.parameters())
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


@pytest.mark.parametrize(("processes", "rows", "cols"), [*GRIDS[:4], (4, 1, 2), (8, 2, 4)])
def test_a_users_loop_with_accumulation_clipping_and_each_optimizer(processes, rows, cols):
    on_ranks(processes, check_training, rows, cols)


class WithOwnHead(nn.Module):
    def __init__(self, body, dropout=0.0):
        super().__init__()
        self.body = body
        self.head = randomised(nn.Sequential(nn.Linear(15, 5), nn.Dropout(dropout), nn.Linear(5, 7)).double())

    def forward(self, images):
        return self.head(self.body(images))


def check_details():
    grid = Grid(2, 2)
    reference, body = pair(grid, num_classes=0)
    reference, model = WithOwnHead(reference), grid.shard(WithOwnHead(body), dtype=torch.float64)
    assert_matches(grid, reference, model)
    norms = [torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1) for network in (model, reference)]
    assert_equal(norms[0].full_tensor(), norms[1])

    torch.manual_seed(grid.rank)
    noisy = grid.shard(WithOwnHead(pair(grid, num_classes=0)[1], dropout=0.5), dtype=torch.float64)
    logits = grid.world.collect(noisy(batch(4)[0]).detach())
    assert torch.equal(logits[0], logits[1]) and not torch.equal(logits[0], logits[2])

    reference, model = pair(grid)
    images, labels = batch(4)
    ours, theirs = grid.split(images).clone().requires_grad_(), images.clone().requires_grad_()
    model(ours).sum().backward()
    reference(theirs).sum().backward()
    assert_equal(ours.grad, grid.split(theirs.grad))

    zeroed = reference.state_dict() | {"head.weight": torch.zeros(7, 15), "head.bias": torch.zeros(7)}
    load_weights(model, zeroed, quiet=True)
    assert F.cross_entropy(model(grid.split(images)), grid.split(labels)).item() == pytest.approx(
        math.log(7), abs=1e-12
    )

    norm = grid.shard(models.LayerNorm2D(15, grid=grid))
    far_from_zero = 1e4 + torch.randn(3, 15, generator=torch.Generator().manual_seed(0))
    expected = F.layer_norm(far_from_zero.double(), (15,), eps=1e-6).float()
    assert_equal(norm(grid.column_axis.part(far_from_zero)), grid.column_axis.part(expected), 5e-3)

    for precision, tolerance in (("bf16", 0.1), ("fp16", 0.02)):
        model = VisionTransformer2D(grid=grid, precision=precision, **AWKWARD)
        load_weights(model, reference.state_dict(), quiet=True)
        reference.zero_grad()
        F.cross_entropy(reference(images), labels).backward()
        assert_equal(backward(grid, model, images, labels).double(), grid.split(reference(images)).detach(), tolerance)
        found = {name: gradient.double() for name, gradient in gradients(model).items()}
        assert_equal(found, {name: p.grad for name, p in reference.named_parameters()}, tolerance)
        assert {p.dtype for p in model.parameters()} == {p.grad.dtype for p in model.parameters()} == {torch.float32}


def test_own_head_input_gradients_zero_logits_large_means_and_mixed_precision():
    on_ranks(4, check_details)


def check_collectives():
    grid = Grid(1, 3)
    index = grid.column_axis.index
    for axis in (grid.column_axis, replace(grid.column_axis, direct_messages=False)):
        for width in (7, 2):
            whole = torch.arange(5.0 * width).view(5, width)
            strided = {
                "transposed": lambda x: x.T.contiguous().T,
                "sliced": lambda x: x.repeat_interleave(2, 1)[:, ::2],
                "expanded": lambda x: x[:1].expand(5, -1),
            }
            for name, stride in strided.items():
                expected = stride(whole)
                part, term = stride(axis.part(whole)), stride(whole * (index + 1))
                before = part.clone(), term.clone()
                assert torch.equal(axis.gather(part, width), expected), name
                assert torch.equal(axis.gather_output(part, width), expected), name
                assert torch.equal(axis.sum_part(term), axis.part(6 * expected)), name
                assert torch.equal(axis.sum_output(term), 6 * expected), name
                assert torch.equal(part, before[0]) and torch.equal(term, before[1]), name
            assert torch.equal(axis.gather(axis.part(whole.T, 0), width, dim=0), whole.T)
    # The backend's own collectives, which NCCL uses, under a whole model.
    grid.column_axis = replace(grid.column_axis, direct_messages=False)
    assert_matches(grid, *pair(grid, embed_dim=16, num_heads=2))


def test_collectives_take_strided_tensors_by_both_transports():
    on_ranks(3, check_collectives)


def check_backend_collectives():
    grid = Grid(2, 2)
    grid.row_axis = replace(grid.row_axis, direct_messages=False)
    grid.column_axis = replace(grid.column_axis, direct_messages=False)
    for memory in ("fast", "saving"):
        assert_matches(grid, *pair(grid, {"memory": memory}))


def test_the_configuration_that_nccl_gets_on_2x2():
    on_ranks(4, check_backend_collectives)


def seeded_pass(rows, cols, options):
    grid = Grid(rows, cols)
    model = VisionTransformer2D(grid=grid, dtype=torch.float64, seed=3, **AWKWARD | {"img_size": 40} | options)
    start = {slot.name: slot.read() for slot in slots(model)}
    backward(grid, model, *batch(12, (3, 40, 40)))
    return start, gradients(model)


def test_one_seed_gives_the_same_weights_and_masks_on_every_grid():
    options = {"drop_path_rate": 0.5, "depth": 3}
    start, expected = seeded_pass(1, 1, options)
    for rows, cols in ((2, 2), (3, 1), (1, 3)):
        weights, found = on_ranks(rows * cols, seeded_pass, rows, cols, options)[0]
        assert_equal(weights, start, 0)
        assert_equal(found, expected)
    assert not torch.allclose(seeded_pass(1, 1, {"depth": 3})[1]["pos_embed"], expected["pos_embed"])


def check_recomputation():
    rates = {"drop_rate": 0.5, "attn_drop_rate": 0.5, "drop_path_rate": 0.5}
    _, expected = seeded_pass(2, 2, rates)
    for options in ({"recompute": True}, {"memory": "saving"}, {"memory": "saving", "recompute": True}):
        assert_equal(seeded_pass(2, 2, rates | options)[1], expected, 1e-12)


def test_recomputation_repeats_the_masks():
    on_ranks(4, check_recomputation)


def test_skipping_dropped_samples_equals_timm_with_the_same_masks():
    grid = Grid()
    reference, model = pair(grid, depth=3, drop_path_rate=0.6)

    class SameMask(nn.Module):
        def __init__(self, ours):
            super().__init__()
            self.mask = ours(torch.ones(7, 1, 1, dtype=torch.float64), (1, 0))

        def forward(self, x):
            return x * self.mask

    for theirs, ours in zip(reference.blocks, model.blocks, strict=True):
        theirs.drop_path1, theirs.drop_path2 = SameMask(ours.drop_path1), SameMask(ours.drop_path2)
    assert [block.drop_path1.drop_prob for block in model.blocks] == pytest.approx([0, 0.3, 0.6])
    assert_matches(grid, reference, model)
    masks = model.blocks[2].drop_path1(torch.ones(20000, 1))
    assert masks.mean() == pytest.approx(1, abs=0.03) and (masks == 0).float().mean() == pytest.approx(0.6, abs=0.02)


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


def check_torch_habits(rows, cols):
    grid = Grid(rows, cols)
    reference, model = pair(grid)
    with torch.inference_mode():
        model(grid.split(batch(4)[0]))
    assert_matches(grid, reference, model)
    other = VisionTransformer2D(grid=grid, **AWKWARD).double()
    load_weights(other, full_state_dict(model), quiet=True)
    assert_matches(grid, reference, other)


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (2, 2)])
def test_inference_mode_recasting_and_a_state_dict_that_only_rank_0_has(rows, cols):
    on_ranks(rows * cols, check_torch_habits, rows, cols)
