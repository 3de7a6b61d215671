import os
import shutil

import pytest
import timm
import torch
import torch.distributed as dist
from torch.profiler import profile
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measuring import collective_calls
from tests.support.processes import on_ranks
from tests.support.reference import AWKWARD, assert_matches, pair
from vit2d import models
from vit2d.models import Grid, InputError, VisionTransformer2D, create_model, list_models, register_model
from vit2d.models.parallel import local, slots
from vit2d.models.registry import outline

SIZES = {"tiny": [16], "small": [16, 32], "base": [16, 32], "large": [16, 32]}
NAMES = [f"vit_{size}_2d_patch{p}_{side}" for size, patches in SIZES.items() for p in patches for side in (224, 384)]


def test_the_fifteen_names_have_timms_shapes():
    assert len({*NAMES, "vit_tiny_2d_patch4_32"} & set(list_models())) == 15
    assert all(callable(getattr(models, name)) for name in list_models())
    for name in NAMES:
        ours = outline(name)
        with torch.device("meta"):
            theirs = timm.create_model(name.replace("_2d", ""), num_classes=1000)
        assert {s.name: s.layout.shape for s in slots(ours)} == {k: v.shape for k, v in theirs.state_dict().items()}
        assert ours.architecture.num_heads == theirs.blocks[0].attn.num_heads
    spec = outline("vit_tiny_2d_patch4_32").architecture
    assert (spec.embed_dim, spec.depth, spec.num_heads, spec.tokens.count) == (512, 6, 8, 65)


def test_registering_and_misspelling(monkeypatch):
    monkeypatch.setattr(models.registry, "_FACTORIES", dict(models.registry._FACTORIES))

    @register_model
    def vit_mine(**overrides):
        return VisionTransformer2D(**AWKWARD | overrides)

    assert create_model("vit_mine", num_classes=0)(torch.zeros(2, 3, 12, 12)).shape == (2, 15)
    with pytest.raises(InputError, match="Did you mean 'vit_base_2d_patch16_224'"):
        create_model("vit_base_patch16_224")


def build_as_last_rank():
    """The last rank has the shortest and the empty shards. Its peers are simulated, since building sends nothing."""
    models.parallel.world.World.new_host_group = lambda self: None
    dist.ProcessGroup.set_timeout = lambda self, timeout: None  # torch 2.11's simulated peers refuse one
    one_of_each_width = ["vit_tiny_2d_patch4_32", *(f"vit_{size}_2d_patch16_224" for size in SIZES)]
    for size in range(2 + int(os.environ["RANK"]), 17, 2):  # two processes share the sizes
        dist.init_process_group("fake", store=FakeStore(), rank=size - 1, world_size=size)
        for rows in [rows for rows in range(1, size + 1) if size % rows == 0]:
            grid = Grid(rows, size // rows)
            for name in one_of_each_width:
                parameters = list(create_model(name, grid=grid, depth=1, num_classes=10).parameters())
                assert sum(local(p).numel() for p in parameters) <= sum(p.numel() for p in parameters) / size
        dist.destroy_process_group()


def test_every_width_builds_on_every_grid_of_up_to_16_ranks():
    on_ranks(2, build_as_last_rank)


def calls_a_block():
    grid = Grid(2, 2)

    def calls(depth, **options):
        model = VisionTransformer2D(grid=grid, **AWKWARD | {"depth": depth} | options)
        with profile() as trace:
            model(torch.zeros(2, 3, 12, 12)).sum().backward()
        return collective_calls(trace)

    modes = [{}, {"memory": "saving"}, {"recompute": True}, {"memory": "saving", "recompute": True}]
    return [calls(3, **options) - calls(2, **options) for options in modes]


def test_collective_calls_a_block():
    assert on_ranks(4, calls_a_block)[0] == [10, 13, 13, 14]


def check_compiled():
    grid = Grid(2, 2)
    assert_matches(grid, *pair(grid, {"compile": True}, embed_dim=8, num_heads=2, mlp_ratio=2, depth=3), size=4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_blocks_equal_timm_on_2x2(tmp_path, monkeypatch):
    # torch would reuse kernels that it cached for another processor's vector width, and they give wrong results.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    on_ranks(4, check_compiled, timeout=600)
