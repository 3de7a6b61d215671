"""What vit2d assumes of torch's private names, and that one file holds them all."""

import ast
import re
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tests.support.pool import on_grids
from tests.support.reference import assert_matches, pair
from tests.support.runs import ROOT
from vit2d import models
from vit2d.models.parallel import local
from vit2d.models.parallel import torch_internals as internals
from vit2d.models.parallel.cpu.fsdp_collectives import PendingReductions

pytestmark = pytest.mark.core


def private_uses(path):
    """Private names that the file reaches in something other than vit2d's own objects."""
    tree = ast.parse(path.read_text())
    own = {"_exit", "_current_frames"}  # both are documented
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own.add(node.attr)
    for node in ast.walk(tree):
        if (isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr) and node.attr not in own) or (
            isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"^\w+ torch.*[. ]_[a-zA-Z]", ast.unparse(node))
        ):
            yield ast.unparse(node)


def test_one_file_holds_every_private_use():
    files = [*(ROOT / "models").rglob("*.py"), *(ROOT / "engine").rglob("*.py")]
    found = {path.name: uses for path in files if (uses := list(private_uses(path)))}
    assert found.keys() == {"torch_internals.py"}, {name: uses for name, uses in found.items() if "torch" not in name}


@pytest.mark.parametrize(
    "register", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_every_kind_of_hook_is_noticed(register):
    layer = nn.Linear(1, 1)
    handle = getattr(layer, f"register_{register}")(print)
    assert internals.has_hooks(layer)
    handle.remove()
    assert not internals.has_hooks(layer)


def test_a_modules_tables():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("scratch", torch.zeros(1), persistent=False)
    assert {name for name, _ in norm.named_buffers() if internals.is_persistent(norm, name)} < norm.state_dict().keys()
    assert not internals.is_persistent(norm, "scratch")
    assert list(internals.children_of(nn.Sequential(norm))) == [norm]
    internals.registered_parameters(norm)["weight"] = derived = 2 * norm.weight
    assert norm.weight is derived


def test_views_and_gradient_hooks_are_noticed():
    x = torch.ones(2, requires_grad=True)
    assert internals.is_view(x[:1])
    assert not internals.is_view(2 * x)
    assert not internals.has_gradient_hooks(x)
    x.register_post_accumulate_grad_hook(print)
    assert internals.has_gradient_hooks(x)


def test_the_backward_pass_and_its_end_are_noticed():
    x, seen = torch.ones(1, requires_grad=True), []

    def during(gradient):
        seen.append(internals.in_backward_pass())
        internals.after_backward_pass(lambda: seen.append(x.grad.item()))

    doubled = 2 * x
    doubled.register_hook(during)
    doubled.backward()
    assert seen == [True, 2]
    assert not internals.in_backward_pass()


def test_the_recompile_limit_is_raised_and_put_back():
    before = torch._dynamo.config.recompile_limit
    with internals.recompile_limit(before + 1):
        assert torch._dynamo.config.recompile_limit == before + 1
    assert torch._dynamo.config.recompile_limit == before


@on_grids("1x4")
def test_gradients_of_uneven_shards_are_laid_out_like_them(grid):
    parameter = grid.shard(models.ViTMLP2D(5, 1.0, grid=grid)).fc1.weight
    (shard,) = internals.differentiable_shards([parameter])
    assert shard.data_ptr() == parameter.to_local().data_ptr() == local(parameter).data_ptr()
    shard.T.sum().backward()
    assert parameter.grad._spec == parameter._spec
    assert parameter.grad.full_tensor().eq(1).all()
    assert internals.placed_like(parameter, 2 * local(parameter.grad)).full_tensor().eq(2).all()


@on_grids("2x2")
def test_reductions_finish_late_and_gathered_weights_are_plain_tensors(grid):
    reference, model = pair(grid)
    with patch.object(PendingReductions, "add", autospec=True, side_effect=PendingReductions.add) as left_pending:
        assert_matches(grid, reference, model)
    gathered = model.blocks[0]._get_fsdp_state()._fsdp_param_group.fsdp_params[0].unsharded_param
    assert left_pending.called
    assert not isinstance(gathered, DTensor)
