"""The collectives, under both transports."""

import pytest
import torch

from tests.support.counting import collective_calls, traced
from tests.support.pool import on_grids
from tests.support.reference import AWKWARD
from vit2d.models import VisionTransformer2D

STRIDED = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded": lambda x: x[:1].expand(5, -1),
}


@pytest.mark.parametrize("layout", STRIDED)
@pytest.mark.parametrize("width", [7, 2])
@on_grids("1x4", "1x4 native")
def test_collectives_take_strided_tensors_and_leave_them_unchanged(grid, layout, width):
    axis, stride, whole = grid.column_axis, STRIDED[layout], torch.arange(5.0 * width).view(5, width)
    expected, part, term = stride(whole), stride(axis.part(whole)), stride(whole * (axis.index + 1))
    before = part.clone(), term.clone()
    assert torch.equal(axis.all_gather(part, width), expected)
    assert torch.equal(axis.start_all_gather(part, width).wait(), expected)
    assert torch.equal(axis.all_gather_output(part, width), expected)
    assert torch.equal(axis.reduce_scatter(term), axis.part(10 * expected))
    assert torch.equal(axis.start_reduce_scatter(term).wait(), axis.part(10 * expected))
    assert torch.equal(axis.all_reduce_output(term), 10 * expected)
    assert torch.equal(part, before[0])
    assert torch.equal(term, before[1])
    assert torch.equal(axis.all_gather(axis.part(whole.T, 0), width, dim=0), whole.T)


@on_grids("2x2", "2x2 native")
def test_only_the_direct_transport_sends_messages_of_its_own(grid):
    model = VisionTransformer2D(grid=grid, **AWKWARD)
    with traced() as trace:
        model(torch.zeros(2, 3, 12, 12)).sum().backward()
    names = {event.name for event in trace.events()}
    assert ("c10d::send" in names) == (grid.transport.name == "direct")


@on_grids("2x2", "2x2 native")
def test_gloo_gets_no_coalesced_gather(grid):
    """Two that finish together make gloo free a string twice, which ends the rank."""
    model = VisionTransformer2D(grid=grid, **AWKWARD)
    with traced() as trace:
        model(torch.zeros(2, 3, 12, 12)).sum().backward()
    names = {event.name for event in trace.events()}
    assert "_c10d_functional::all_gather_into_tensor" in names
    assert not [name for name in names if name.startswith("c10d::allgather") and "coalesced" in name]


@pytest.mark.slow
@on_grids("2x2")
def test_collective_calls_a_block(grid):
    def calls(depth, **options):
        model = VisionTransformer2D(grid=grid, **AWKWARD | {"depth": depth} | options)
        with traced() as trace:
            model(torch.zeros(2, 3, 12, 12)).sum().backward()
        return collective_calls(trace)

    modes = [{}, {"memory": "saving"}, {"recompute": True}, {"memory": "saving", "recompute": True}]
    assert [calls(3, **options) - calls(2, **options) for options in modes] == [12, 15, 15, 16]


@pytest.mark.parametrize("width", [7, 2])
@on_grids("1x4", "1x4 native")
def test_each_collective_has_the_backward_pass_that_it_names(grid, width):
    axis = grid.column_axis
    whole = torch.arange(5.0 * width).view(5, width)
    own = whole * (axis.index + 1)
    summed = whole * 10
    from_each_rank = whole * (1 + torch.arange(width) // axis.longest(width))
    # A collective, its input, the gradient of its output, and the gradient of its input.
    cases = [
        (lambda x: axis.all_gather(x, width), axis.part(whole), own, axis.part(summed)),
        (lambda x: axis.start_all_gather(x, width).wait(), axis.part(whole), own, axis.part(summed)),
        (lambda x: axis.all_gather_output(x, width), axis.part(whole), own, axis.part(own)),
        (axis.reduce_scatter, whole, axis.part(own), from_each_rank),
        (lambda x: axis.start_reduce_scatter(x).wait(), whole, axis.part(own), from_each_rank),
        (axis.all_reduce, whole, own, summed),
        (axis.all_reduce_output, whole, own, own),
        (axis.all_reduce_gradient, whole, own, summed),
    ]
    for collective, x, output_gradient, expected in cases:
        leaf = x.clone().requires_grad_()
        collective(leaf).backward(output_gradient)
        assert torch.equal(leaf.grad, expected)
