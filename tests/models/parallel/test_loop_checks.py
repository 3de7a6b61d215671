"""Mistakes in a user's own loop are errors, and the right ways equal one process."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.pool import on_grids
from tests.support.reference import assert_equal, batch, gradients, pair, randomised
from vit2d.models import InputError
from vit2d.models.parallel import loop_checks


def new_head():
    return randomised(nn.Linear(15, 7).double())


def train_two_steps(optimizers, losses_of):
    for step in range(2):
        losses_of(*batch(4, seed=step)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("trained", ["together", "apart", "head alone"])
@on_grids("2x2")
def test_an_unsharded_head_in_the_loop_is_refused(grid, trained):
    body = pair(grid, num_classes=0)[1].requires_grad_(trained != "head alone")
    head = new_head()
    groups = {
        "together": [[*body.parameters(), *head.parameters()]],
        "apart": [body.parameters(), head.parameters()],
        "head alone": [head.parameters()],
    }
    optimizers = [torch.optim.SGD(group, lr=0.1) for group in groups[trained]]
    with pytest.raises(InputError, match=r"shape \(7, 15\) that is not on the grid.*grid\.shard"):
        train_two_steps(optimizers, lambda x, y: F.cross_entropy(head(body(grid.split(x))), grid.split(y)))


@on_grids("2x2")
def test_a_head_that_is_sharded_by_itself_or_gets_gathered_features_equals_one_process(grid):
    def trained_bias(body, head, losses_of):
        train_two_steps([torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)], losses_of)
        return head.bias

    reference, body = pair(grid, num_classes=0)
    head = new_head()
    expected = trained_bias(reference, head, lambda x, y: F.cross_entropy(head(reference(x)), y))

    head = new_head()
    bias = trained_bias(body, head, lambda x, y: F.cross_entropy(head(grid.gather(body(grid.split(x)))), y))
    assert_equal(bias, expected)

    body = pair(grid, num_classes=0)[1]
    head = grid.shard(new_head(), dtype=torch.float64)
    bias = trained_bias(body, head, lambda x, y: F.cross_entropy(head(body(grid.split(x))), grid.split(y)))
    assert_equal(bias.full_tensor(), expected)


@on_grids("2x2")
def test_an_optimizer_that_only_one_rank_has_does_not_hang(grid):
    body = pair(grid, num_classes=0)[1]
    head = new_head()
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
    images, labels = batch(4)
    with patch.object(loop_checks, "_PEER_WAIT_SECONDS", 0.05):
        for _ in range(3):
            features = grid.gather(body(grid.split(images))).detach()
            if grid.rank == 0:
                F.cross_entropy(head(features), labels).backward()
                optimizer.step()


MEAN_LOSSES = {
    "plain": F.cross_entropy,
    "accumulated": lambda logits, labels: F.cross_entropy(logits, labels) / 2,
    "by hand": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none").mean(),
    "squares": lambda logits, labels: F.mse_loss(logits, torch.zeros_like(logits)).float(),
}


@on_grids("2x2", "4x1")
def test_a_mean_loss_over_unequal_shares_is_refused(grid):
    images, labels = batch(5)
    for loss_of in MEAN_LOSSES.values():
        loss = loss_of(pair(grid)[1](grid.split(images)), grid.split(labels))
        with pytest.raises(InputError, match=r"rows have \[(3, 2|2, 2, 1, 0)\].*grid\.mean"):
            loss.backward()


@on_grids("2x2", "4x1/2", "2x1 on 4")
def test_right_losses_over_unequal_shares_equal_one_process(grid):
    images, labels = batch(7)
    own_labels = grid.split(labels)
    factor = grid.batch_axis.size / 7
    right_losses = [
        lambda logits: grid.mean(F.cross_entropy(logits, own_labels, reduction="none")),
        lambda logits: F.cross_entropy(grid.gather(logits, total=7), labels),
        lambda logits: F.cross_entropy(logits, own_labels, reduction="sum") * factor,
        lambda logits: F.cross_entropy(logits, own_labels) * len(logits) * factor,
    ]
    reference, model = pair(grid)
    F.cross_entropy(reference(images), labels).backward()
    for loss_of in right_losses:
        model.zero_grad()
        loss_of(model(grid.split(images))).backward()
        assert_equal(gradients(model), {name: parameter.grad for name, parameter in reference.named_parameters()})


@on_grids("2x2")
def test_the_gradient_of_the_input_may_come_from_a_mean_loss(grid):
    images, labels = batch(5)
    share = grid.split(images).clone().requires_grad_()
    loss = F.cross_entropy(pair(grid)[1](share), grid.split(labels))
    assert torch.autograd.grad(loss, share)[0].any()


@on_grids("2x2")
def test_a_mean_loss_over_equal_shares_passes_though_another_batch_was_split_unequally(grid):
    reference, model = pair(grid)
    images, labels = batch(8)
    own_images = grid.split(images)
    own_labels = grid.split(labels)
    grid.split(batch(7)[0])  # the first row has four samples of either batch
    with patch.object(loop_checks, "_PEER_WAIT_SECONDS", 0.05):
        F.cross_entropy(model(own_images), own_labels).backward()
    F.cross_entropy(reference(images), labels).backward()
    assert_equal(gradients(model), {name: parameter.grad for name, parameter in reference.named_parameters()})


@on_grids("2x2")
def test_each_row_may_optimise_its_own_inputs(grid):
    model = pair(grid)[1].requires_grad_(False)
    images, labels = batch(4)
    share = grid.split(images).clone().requires_grad_()
    train_two_steps([torch.optim.SGD([share], lr=0.1)], lambda *_: F.cross_entropy(model(share), grid.split(labels)))
    assert not torch.equal(share, grid.split(images))


@on_grids("2x2")
def test_rounding_errors_in_a_gradient_of_zero_are_no_difference_between_rows(grid):
    body = pair(grid, num_classes=0)[1]
    head = new_head()
    head.bias.register_hook(lambda gradient: torch.full_like(gradient, 1e-9 * (1 + grid.rank)))
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    train_two_steps([optimizer], lambda x, y: F.cross_entropy(head(grid.gather(body(grid.split(x)))), y))


@on_grids("2x2")
def test_the_checks_end_after_the_first_steps(grid):
    body = pair(grid, num_classes=0)[1]
    head = new_head()
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    images, labels = batch(5)

    def step():
        F.cross_entropy(head(grid.gather(body(grid.split(images)))), labels).backward()
        optimizer.step()

    for _ in range(5):
        step()
    with patch.multiple(loop_checks, default_store=None, _running_loss=None, _outermost_caller=None):
        step()
