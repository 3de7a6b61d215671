"""A block as one graph, with its collectives."""

import shutil

import pytest
import torch

from tests.support.counting import graphs, hidden_collectives, order_of_work, traced
from tests.support.pool import on_grids
from tests.support.reference import (
    AWKWARD,
    assert_equal,
    assert_matches,
    backward,
    batch,
    gradients,
    pair,
    with_our_masks,
)
from tests.support.runs import losses, train
from vit2d import models
from vit2d.models import Grid, VisionTransformer2D
from vit2d.models.parallel import RngKey
from vit2d.models.parallel.torch_internals import inductor_cache_folder

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
MODES = {"fast": {}, "saving": {"memory": "saving"}, "recomputing": {"recompute": True}}


def assert_compiled_matches(grid, options, kernels=False, size=7, **sizes):
    """The first block drops no paths, and shares a graph with one that does. A class token's last block has its own."""
    sizes = {"depth": 3, "drop_path_rate": 0.5, "init_values": 0.5} | sizes
    reference, model = pair(grid, {"compile": True, **options}, **sizes)
    with graphs(1 if sizes.get("global_pool") == "avg" else 2, kernels):
        assert_matches(grid, reference, model, size, **with_our_masks(grid, reference, model, size))


@pytest.mark.slow
@on_grids("1x2 native", "2x2")
@pytest.mark.core
def test_a_block_is_one_graph_and_equals_timm(grid):
    assert_compiled_matches(grid, {"overlap": 2}, global_pool="avg")


@pytest.mark.slow
@on_grids("1x2")
def test_selective_recomputation_is_within_the_graph(grid):
    assert_compiled_matches(grid, {"recompute": "selective"}, global_pool="avg")


@pytest.mark.slow
@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
@on_grids("1x2")
def test_a_column_may_have_no_head(grid, options):
    assert_compiled_matches(grid, options, num_heads=1)


@pytest.mark.slow
@needs_compiler
@on_grids("1x2", timeout=900)
def test_generated_kernels_equal_timm_in_parts_on_uneven_columns(grid):
    assert_compiled_matches(grid, {"memory": "saving", "overlap": 2}, True, size=4, num_heads=1, global_pool="avg")


@pytest.mark.slow
@needs_compiler
@on_grids("2x2 native", timeout=900)
def test_generated_kernels_equal_timm_with_weights_that_are_gathered_again(grid):
    even = {"embed_dim": 8, "num_heads": 2, "mlp_ratio": 2}  # all ranks then share their kernels
    assert_compiled_matches(grid, {"memory": "saving", "recompute": True}, True, size=4, **even)


@pytest.mark.slow
@needs_compiler
@on_grids("1x2 native", timeout=900)
def test_generated_code_overlaps_and_repeats_its_dropout_masks(grid):
    block = grid.shard(models.ViTBlock2D(16, 4, grid=grid, compile=True, drop_rate=0.3), overlap=4)
    x = torch.ones(4, 5, 8).cumsum(-1).requires_grad_()
    with graphs(1, kernels=True):
        first, other = block(x, RngKey(1, 0)), block(x, RngKey(2, 0))
        first.sum().backward()
        with traced() as forward:
            again = block(x, RngKey(1, 0))
        with traced() as backward_pass:
            again.sum().backward()
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(first[0], first[1])
    # Of 17 waits, at most 12 can be hidden.
    for trace in (forward, backward_pass):
        assert hidden_collectives(order_of_work(trace))[0] >= 10, order_of_work(trace)


@pytest.mark.slow
@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
@on_grids("1x2")
def test_dropouts_gradient_belongs_to_the_masks_of_the_forward_pass(grid, options):
    rates = {"drop_rate": 0.3, "attn_drop_rate": 0.3, "drop_path_rate": 0.3}
    _, model = pair(grid, {"compile": True, "overlap": 2, **options, **rates}, global_pool="avg")
    images, direction = batch(4)[0].requires_grad_(), batch(4, seed=2)[0]
    with graphs(1):
        model(images, step=1).sum().backward()
        above, below = (model(images + shift * direction, step=1).sum() for shift in (1e-6, -1e-6))
    assert ((above - below) / 2e-6).item() == pytest.approx((images.grad * direction).sum().item(), rel=1e-5)


class Untraceable(torch.nn.GELU):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"memory": "saving"}], ids=["fast", "saving"])
@on_grids("1x2 native")
def test_a_layer_that_breaks_the_graph_while_parts_travel(grid, options):
    reference, model = pair(grid, {"compile": True, "overlap": 2} | options, global_pool="avg")
    for block in model.blocks:
        block.mlp.act = Untraceable()
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_matches(grid, reference, model, 4)


@pytest.mark.slow
@on_grids("1x2")
def test_quantized_blocks_are_one_graph(grid):
    plain, compiled = (models.quantize(pair(grid, {"compile": flag})[1], "int4-g4") for flag in (False, True))
    with graphs(2):
        assert_equal(*(backward(grid, model, *batch(3)) for model in (plain, compiled)))
    assert_equal(gradients(plain), gradients(compiled))


@pytest.mark.slow
def test_a_run_with_many_shapes_stays_compiled_and_follows_the_eager_one(tmp_path):
    """Parts of 4, 3 and 2 samples in training and of 4 and 1 in validation, for the last block and the others."""
    settings = "model.drop_path_rate=0.3 model.depth=3 train.batch_size=7 train.accumulation=2 train.ema_decay=0.9"
    train(tmp_path / "eager", settings)
    with graphs(10):
        train(tmp_path / "compiled", f"{settings} train.compile=true")
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "eager"), rel=1e-5)


def test_auto_leaves_blocks_on_a_cpu_uncompiled():
    with graphs(0):
        VisionTransformer2D(compile="auto", **AWKWARD)(torch.zeros(1, 3, 12, 12))


@pytest.mark.core
def test_kernels_for_another_processor_are_kept_apart(tmp_path, monkeypatch):
    def folder_for(capability):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        Grid()
        Grid()
        return inductor_cache_folder()

    assert folder_for("AVX2") == folder_for("AVX2") != folder_for("AVX512")
    assert folder_for("AVX2").parent == tmp_path
