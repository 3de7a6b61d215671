"""Gathers, sums and means over the global batch."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from tests.support.fake_cuda.device import Device
from tests.support.pool import on_grids
from tests.support.reference import assert_equal
from vit2d.models import Grid, InputError
from vit2d.models.parallel import NeedsWholeBatch, RngKey

GRIDS = ("4x1", "2x2 native", "4x1/2", "2x1 on 4 native", "2x1/2 on 4", "1x4")


def micro_batch(grid, total):
    return grid.at(RngKey(1, grid.batch_axis.span(total).start), 0, grid.shares_of(total))


def values(total):
    return torch.randn(total, 3, generator=torch.Generator().manual_seed(total), dtype=torch.float64)


@on_grids(*GRIDS)
def test_values_and_gradients_are_those_of_one_process(grid):
    """The mean over the rows that follows for a weight takes back the factor of `batch_axis.size`."""
    pairs = [(grid.sum, lambda x: x.sum(0)), (grid.mean, lambda x: x.mean(0)), (grid.gather, lambda x: x)]
    for total in (8, 7, 1):
        for over_grid, over_tensor in pairs:
            whole = values(total).requires_grad_()
            share = grid.split(whole.detach()).requires_grad_()
            expected = over_tensor(whole)
            with micro_batch(grid, total):
                found = over_grid(share)
            assert_equal(found, expected)
            expected.sin().sum().backward()
            found.sin().sum().backward()
            assert_equal(share.grad / grid.batch_axis.size, grid.split(whole.grad))


@on_grids("4x1")
def test_sums_of_integers_and_half_precision_lose_nothing(grid):
    assert grid.sum(grid.split(torch.full((5,), 2**40 + 1))).item() == 5 * (2**40 + 1)
    assert grid.mean(grid.split(torch.arange(5) < 2)).item() == pytest.approx(0.4)
    assert grid.sum(grid.split(torch.ones(1001, dtype=torch.bfloat16))).item() == 1001
    assert grid.mean(grid.split(torch.ones(1001, dtype=torch.bfloat16))).item() == 1


@on_grids("4x1", "2x2 native")
def test_no_host_waits_for_lengths_that_it_knows(grid):
    start_collect = grid.world.start_collect

    def post_only(number):
        start_collect(number)
        return lambda: pytest.fail("waited for the lengths")

    whole = values(7)
    with patch.multiple(grid.world, start_collect=post_only, collect=None):
        assert_equal(grid.gather(grid.split(whole), total=7), whole)
        assert_equal(grid.mean(grid.split(whole)), whole.mean(0))
        with micro_batch(grid, 7):
            assert_equal(grid.gather(grid.split(whole)), whole)


@on_grids("4x1", "4x1/2")
def test_other_lengths_than_one_per_sample(grid):
    for total in (8, 6):
        whole = values(total)
        share = grid.split(whole)
        is_kept = torch.arange(total) != 0
        for context in (micro_batch(grid, total), nullcontext()):
            with context:
                assert_equal(grid.gather(share.repeat_interleave(2, 0)), whole.repeat_interleave(2, 0))
                assert_equal(grid.gather(share.sum(0, keepdim=True)).sum(0), whole.sum(0))
                assert_equal(grid.gather(share[grid.split(is_kept)], uneven=True), whole[is_kept])


def gather_a_selection():
    grid = Grid(2, 1)
    with micro_batch(grid, 4):
        grid.gather(grid.split(values(4))[grid.rank :])


def test_a_selection_that_only_some_rows_notice_is_refused(ranks):
    with pytest.raises(RuntimeError, match=r"InputError.*lengths \[2, 1\].*\[2, 2\] samples.*uneven=True"):
        ranks(2, gather_a_selection, timeout=60)


@pytest.mark.parametrize("method", ["gather", "sum", "mean"])
def test_one_process_refuses_what_a_grid_would(method):
    grid = Grid(device="cpu")
    with pytest.raises(NeedsWholeBatch), grid.batch_incomplete():
        getattr(grid, method)(torch.ones(2))
    with pytest.raises(InputError, match="got a scalar"):
        getattr(grid, method)(torch.tensor(1.0))
    with pytest.raises(InputError, match="total=3"):
        grid.gather(torch.ones(2), total=3)


def waits_of_batch_collectives():
    grid = Grid(2, 1)
    share = grid.split(values(5).float()).requires_grad_()
    grid.mean(share).sum().backward()  # NCCL connects at its first call
    with Device().counting_waits() as waits, micro_batch(grid, 5):
        gathered = grid.gather(share)
        (gathered.sum() + grid.sum(share).sum() + grid.mean(share).sum()).backward()
    return len(gathered), dict(waits)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 3])
def test_the_host_never_waits_for_a_gpu(simulator, rank):
    assert simulator(waits_of_batch_collectives, world=4, rank=rank) == (5, {})
