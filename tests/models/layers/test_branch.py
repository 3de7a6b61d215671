"""Column traffic that travels while other parts are computed."""

import pytest
import torch

from tests.support.counting import ProductCounter, collective_calls, hidden_collectives, order_of_work, traced
from tests.support.pool import on_grids
from tests.support.reference import AWKWARD, assert_matches, pair
from vit2d import models
from vit2d.models import VisionTransformer2D
from vit2d.models.parallel import Transport
from vit2d.models.parallel.cpu import DirectTransport

MODES = {"fast": {}, "saving": {"memory": "saving"}, "recomputing": {"recompute": True}}
MODES["selective"] = {"recompute": "selective"}


@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
@on_grids("2x2 native", "1x4", slow=["2x2", "2x3 native"])
def test_parts_equal_timm_when_cut_by_samples_or_by_tokens(grid, options):
    reference, model = pair(grid, {"overlap": 3, **options}, init_values=0.5)
    for size in (7, 1):
        assert_matches(grid, reference, model, size)


def passes_of_a_block(grid, samples=4, **options):
    block = grid.shard(models.ViTBlock2D(16, 4, grid=grid), **options)
    x = torch.randn(samples, 5, 4, requires_grad=True)
    with traced() as forward:
        output = block(x)
    with traced() as backward_pass:
        output.sum().backward()
    return order_of_work(forward), order_of_work(backward_pass)


@on_grids("1x4", "1x4 native")
def test_both_passes_compute_while_collectives_travel(grid):
    # Each pass has one collective for the norms' weights, and two for each part of each branch. Nothing can hide a
    # branch's first gather and last sum.
    for letters in passes_of_a_block(grid, overlap=1):
        assert hidden_collectives(letters) == (0, 5)
    for letters in passes_of_a_block(grid, overlap=4):
        assert hidden_collectives(letters) == (12, 17)


@on_grids("1x4")
def test_one_sample_and_the_saving_mode_overlap_too(grid):
    for options in ({"samples": 1}, {"memory": "saving"}):
        for letters in passes_of_a_block(grid, overlap=4, **options):
            assert hidden_collectives(letters)[0] >= 12


@on_grids("1x4")
def test_the_saving_mode_repeats_no_product(grid):
    def operations(memory):
        block = grid.shard(models.ViTBlock2D(16, 4, grid=grid), overlap=4, memory=memory)
        output = block(torch.randn(4, 5, 4, requires_grad=True))
        with ProductCounter() as counter:
            output.sum().backward()
        return counter.products

    assert operations("saving") == operations("fast") == 4 * 4 * 2  # parts, matrices, and gradients of each


@pytest.mark.parametrize("overlap", [1, 2])
@on_grids("1x1", "1x4")
def test_selective_recomputation_keeps_less_and_repeats_no_product_or_collective(grid, overlap):
    def kept_and_work(selective):
        block = models.ViTBlock2D(64, 4, grid=grid)
        if selective:
            block.recompute(selective=True)
        grid.shard(block, overlap=overlap)
        x = torch.randn(4, 100, 64 // grid.cols, requires_grad=True)
        storages = {}

        def note(tensor):
            if tensor.numel() % 100 == 0:  # which no weight's is
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = block(x)
        kept = sum(storages.values())
        with traced() as backward_pass, ProductCounter() as counter:
            output.sum().backward()
        return kept / x.nbytes, (counter.products, collective_calls(backward_pass))

    (kept, work), (kept_selectively, selective_work) = kept_and_work(False), kept_and_work(True)
    assert selective_work == work
    assert kept - kept_selectively == pytest.approx(2 * grid.cols + 4, abs=0.6)  # two whole norms, and the activation


@on_grids("1x4", "1x4 native")
def test_recomputation_leaves_no_collective_under_way(grid):
    model = VisionTransformer2D(grid=grid, overlap=2, recompute=True, **AWKWARD)
    with traced() as trace:
        model(torch.zeros(4, 3, 12, 12)).sum().backward()
    assert torch._C._distributed_c10d._get_work_registry_size() == 0
    assert "S" in order_of_work(trace)


def test_the_number_of_parts_goes_by_size_and_links():
    megabyte, apart = 2**20, DirectTransport(["a", "b", "c", "d"], sharing=2)
    assert [apart.parts(size * megabyte) for size in (0, 1, 2, 100)] == [1, 1, 2, 4]
    assert DirectTransport(["a", "a", "b", "b"], sharing=2).parts(4 * megabyte) == 1
    assert [Transport().parts(size * megabyte) for size in (20, 200, 2000)] == [1, 2, 4]
