import pytest
import timm
import torch
import torch.distributed as dist

from tests.support.processes import on_ranks, simulate_peers
from tests.support.reference import AWKWARD
from vit2d import models
from vit2d.models import Grid, InputError, VisionTransformer2D, create_model, list_models, register_model
from vit2d.models.parallel import divisors, local, slots
from vit2d.models.registry import outline
from vit2d.models.weights import timm_names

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


@pytest.mark.parametrize(
    ("name", "in_timm"),
    [
        ("vit_huge_2d_patch14_224", "vit_huge_patch14_224"),
        ("vit_giant_2d_patch14_224", "vit_giant_patch14_224"),
        ("vit_7b_2d_patch16_224", "vit_7b_patch16_dinov3"),
    ],
)
def test_the_largest_names_have_timms_shapes(name, in_timm):
    ours = outline(name)
    with torch.device("meta"):
        theirs = timm.create_model(in_timm, num_classes=1000)
        state = timm_names(ours.architecture, {slot.name: torch.empty(slot.layout.shape) for slot in slots(ours)})
    assert {k: v.shape for k, v in state.items()} == {k: v.shape for k, v in theirs.state_dict().items()}
    block = theirs.blocks[0]
    assert (ours.architecture.num_heads, ours.architecture.norm_eps) == (block.attn.num_heads, block.norm1.eps)


def test_registering_and_misspelling(monkeypatch):
    monkeypatch.setattr(models.registry, "_FACTORIES", dict(models.registry._FACTORIES))

    @register_model
    def vit_mine(**overrides):
        return VisionTransformer2D(**AWKWARD | overrides)

    assert create_model("vit_mine", num_classes=0)(torch.zeros(2, 3, 12, 12)).shape == (2, 15)
    with pytest.raises(InputError, match="Did you mean 'vit_base_2d_patch16_224'"):
        create_model("vit_base_patch16_224")


def build_as_first_and_last_rank(width):
    """They have the longest and the shortest shards. Their peers are simulated, since building sends nothing."""
    sizes = {"embed_dim": width, "num_heads": width // 64, "depth": 1, "mlp_ratio": 0.5, "patch_size": 4, "img_size": 8}
    for size in range(2, 17):
        for rank in (0, size - 1):
            simulate_peers(size, rank)
            for rows in divisors(size):
                grid = Grid(rows, size // rows)
                model = VisionTransformer2D(grid=grid, num_classes=10, **sizes)
                for slot in slots(model):
                    assert local(slot.parameter).shape == chunk_of(slot, grid).shape, (slot.name, str(grid), rank)
            dist.destroy_process_group()


def chunk_of(slot, grid):
    """This rank's piece, as `torch.chunk` cuts it."""
    piece = torch.empty(slot.layout.stored_shape)
    for dim, axis in enumerate([grid.row_axis, grid.column_axis][: 1 + slot.layout.by_columns]):
        chunks = piece.chunk(axis.size, dim)
        piece = chunks[axis.index] if axis.index < len(chunks) else piece.narrow(dim, 0, 0)
    return piece


@pytest.mark.slow
def test_every_grid_of_up_to_16_ranks_gives_a_rank_its_chunk():
    """With vit_tiny's three heads, most of these grids leave some columns none."""
    on_ranks(1, build_as_first_and_last_rank, 192)
