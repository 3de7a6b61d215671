"""Muon against timm's, in float64."""

from functools import partial
from unittest.mock import patch

import pytest
import timm.optim.muon
import torch
from torch import nn

from tests.support.pool import on_grids
from tests.support.reference import AWKWARD, assert_equal, pair
from tests.support.runs import assert_same_progress, config, losses, train, train_each
from tests.support.variants import variant_pair
from vit2d.engine.training.optimization import Optimization
from vit2d.engine.training.optimizers import muon
from vit2d.models import VisionTransformer2D
from vit2d.models.parallel import slots, whole_tensors
from vit2d.models.parallel.torch_internals import placed_like
from vit2d.models.weights import timm_names

SETTINGS = (
    "optimizer.name=muon optimizer.lr=0.02 optimizer.weight_decay=0.1 optimizer.decay_everything=true "
    "schedule.name=constant schedule.warmup_epochs=0 train.clip_grad_norm=null"
)


def assert_follows_timm(model, theirs, as_theirs, nesterov=False):
    """Gives both the same random gradients. `as_theirs` turns our whole tensors into the reference's, by name."""
    optimization = Optimization(model, config("unused", f"{SETTINGS} optimizer.nesterov={nesterov}"), 1, 3)
    reference = timm.optim.Muon(
        theirs.values(), lr=0.02, weight_decay=0.1, momentum=0.9, nesterov=nesterov, betas=(0.9, 0.999), eps=1e-8
    )
    in_float64 = partial(timm.optim.muon.zeropower_via_newtonschulz, dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    for step in (1, 2, 3):
        gradients = {}
        for slot in optimization.slots:
            gradients[slot.name] = torch.randn(slot.layout.shape, generator=generator, dtype=torch.float64)
            shard = slot.layout.to_stored(gradients[slot.name])[slot.rows.start : slot.rows.stop]
            shard = shard[:, slot.columns] if slot.layout.by_columns else shard
            slot.parameter.grad = placed_like(slot.parameter, shard.clone(memory_format=torch.contiguous_format))
        for name, gradient in as_theirs(gradients).items():
            theirs[name].grad = gradient
        optimization.update(step, wants_norm=False)
        with patch.object(timm.optim.muon, "zeropower_via_newtonschulz", in_float64):
            reference.step()

    found = as_theirs({slot.name: slot.read() for slot in optimization.slots})
    matrices = [name for name in found if reference.state[theirs[name]]["use_muon"]]
    assert len(matrices) >= 8
    names = matrices if nesterov else found  # with Nesterov's momentum, timm gives the others NAdamW
    assert_equal({name: found[name] for name in names}, {name: theirs[name].detach() for name in names})


def assert_vit_follows_timm(reference, model, nesterov=False):
    assert_follows_timm(model, dict(reference.named_parameters()), partial(timm_names, model.architecture), nesterov)


@on_grids("1x1", "2x2", "1x2 on 4", slow=["1x4", "4x1 native", "1x1 on 4"])
def test_muon_equals_timms(grid):
    assert_vit_follows_timm(*pair(grid))


@pytest.mark.parametrize("variant", ["packed gates", "eva02", "attention pooling"])
@on_grids("2x2")
def test_fused_and_separate_matrices_are_taken_as_timm_has_them(grid, variant):
    with patch.object(whole_tensors, "_ELEMENTS_PER_STACK", 2000):
        assert_vit_follows_timm(*variant_pair(grid, variant), nesterov=variant == "eva02")


def separate_matrices(tensors):
    """q, k and v each have their own adapter."""
    return {
        f"{name}.{number}": part.clone()
        for name, tensor in tensors.items()
        for number, part in enumerate(tensor.chunk(3 if ".qkv." in name else 1))
    }


@on_grids("2x2")
def test_adapters_and_ordinary_layers_equal_timms(grid):
    vit = VisionTransformer2D(grid=grid, dtype=torch.float64, **AWKWARD, qkv_fused=False, lora={"rank": 4})
    model = grid.shard(nn.Sequential(vit, nn.Linear(7, 5), nn.Linear(5, 3)), dtype=torch.float64)
    start = separate_matrices({slot.name: slot.read() for slot in slots(model) if slot.parameter.requires_grad})
    assert_follows_timm(model, {name: nn.Parameter(tensor) for name, tensor in start.items()}, separate_matrices)


@on_grids("2x2", "1x2 on 4")
def test_each_matrix_is_orthogonalised_once_and_the_work_is_even(grid):
    model = VisionTransformer2D(grid=grid, **AWKWARD | {"depth": 6})
    optimization = Optimization(model, config("unused", SETTINGS), 1, 1)
    model(torch.ones(2, 3, 12, 12)).sum().backward()
    with patch.object(muon, "_orthogonalised", wraps=muon._orthogonalised) as orthogonalise:
        optimization.update(1, wants_norm=False)
    own = sum(muon.newton_schulz_flops(call.args[0]) * len(call.args[1]) for call in orthogonalise.call_args_list)
    total = sum(muon.newton_schulz_flops(slot.layout) for slot in slots(model) if muon.is_matrix(slot.layout))
    each = grid.world.collect(own)
    assert sum(each) == total
    assert max(each) < 0.27 * total


def test_a_run_resumes_on_another_grid(ranks, tmp_path):
    settings = "optimizer.name=muon optimizer.lr=0.01 optimizer.eps=1e-3 train.epochs=1"
    train(tmp_path / "whole", settings)
    ranks(4, train_each, tmp_path, {"parts": f"{settings} parallel.grid=2x2 train.max_steps=2"})
    ranks(4, train_each, tmp_path, {"parts": f"{settings} parallel.grid=2x1"})
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "whole"), abs=1e-4)
    assert_same_progress(tmp_path / "parts", tmp_path / "whole", settings, 0.01)
