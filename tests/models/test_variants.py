"""Each way in which later ViTs differ from the first, against timm."""

import pytest
import timm
import torch

from tests.support.counting import graphs
from tests.support.pool import on_grids
from tests.support.reference import assert_equal, assert_matches, batch, with_our_masks
from tests.support.runs import cli, losses, train
from tests.support.variants import OF_BLOCKS, ROTARY, VARIANTS, variant_pair
from vit2d.models import Grid, InputError, VisionTransformer2D, full_state_dict, load_model
from vit2d.models.checkpoint import Description
from vit2d.models.parallel import RngKey
from vit2d.models.preprocessing import Preprocessing
from vit2d.models.weights import export, open_weights, save_weights


def assert_variant_matches(grid, name, size=7, **options):
    reference, model = variant_pair(grid, name, **options)
    place = with_our_masks(grid, reference, model, size) if "drop_path_rate" in options else {}
    assert_matches(grid, reference, model, size, model.architecture.sample_shape, **place)
    return reference, model


@on_grids("1x1", "2x2", slow=["2x3"])
def test_every_variant_equals_timm(grid):
    for name in VARIANTS:
        reference, model = assert_variant_matches(grid, name)
        state = full_state_dict(model)
        assert_equal(state, reference.state_dict() if grid.rank == 0 else {}, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"overlap": 2, "recompute": True}),
        (7, {"overlap": 3, "memory": "saving", "drop_path_rate": 0.6}),
        (1, {"recompute": "selective"}),
    ],
    ids=["a row without samples", "saving in parts", "selective"],
)
@on_grids("2x2 native")
def test_variants_in_the_other_modes(grid, size, options):
    for name in [*OF_BLOCKS, "perception encoder"]:
        assert_variant_matches(grid, name, size, **options)


@on_grids("4x1")
def test_rows_without_samples_give_every_weight_a_gradient(grid):
    for name in ("one head", "sapiens2"):
        assert_variant_matches(grid, name, size=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_BLOCKS)
@on_grids("1x2")
def test_a_variants_block_is_one_graph(grid, name):
    with graphs(2 if VARIANTS[name][1].get("global_pool", "token") == "token" else 1):
        assert_variant_matches(grid, name, compile=True)


@on_grids("2x2")
def test_chosen_patches_keep_their_own_angles(grid):
    """As a masked autoencoder's encoder sees them. timm's patch dropout is the reference."""
    reference, model = variant_pair(grid, "dinov3", overlap=2, drop_path_rate=0.5)
    images, chosen = batch(7)[0], torch.rand(7, 9, generator=torch.Generator().manual_seed(0)).argsort(1)[:, :4]
    place = RngKey(*with_our_masks(grid, reference, model, 7).values())

    class Keep(torch.nn.Module):
        def forward(self, x):
            return torch.cat([x[:, :5], x[:, 5:][torch.arange(7)[:, None], chosen]], 1), chosen

    reference.patch_drop = Keep()
    with grid.at(place, seed=0):
        found = model.encode_patches(grid.split(images), grid.split(chosen))
    assert_equal(found, grid.column_axis.part(grid.split(reference.forward_features(images))))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_saved_and_exported_to_timm(tmp_path, name):
    reference, model = variant_pair(Grid(), name)
    images = batch(2, model.architecture.sample_shape)[0]
    save_weights(
        tmp_path / "own.safetensors", full_state_dict(model), Description(model.architecture, Preprocessing(), None)
    )
    assert_equal(load_model(tmp_path / "own.safetensors", dtype=torch.float64)[0](images), reference(images))
    assert export(open_weights(tmp_path / "own.safetensors"), tmp_path / "timm", "timm", "fp32", None, {}) == []
    exported = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()
    assert_equal(exported(images.float()), reference(images).float(), 1e-5)


def test_positions_move_into_prefix_tokens_and_out_again():
    images = batch(2)[0]
    for name, apart in (("registers", True), ("registers without positions", False)):
        reference, model = variant_pair(Grid(), name, no_embed_class=apart)
        assert_equal(model(images), reference(images))


def test_a_config_chooses_the_variant_and_verify_agrees(tmp_path, capsys):
    keys = (
        "rope_type=cat ref_feat_shape=[2,2] mlp_layer=swiglu act_layer=silu key_bias=false reg_tokens=2 pos_embed=none"
    )
    settings = " ".join(f"model.{key}" for key in keys.split())
    train(tmp_path / "whole", settings)
    train(tmp_path / "parts", f"{settings} train.max_steps=3")
    train(tmp_path / "parts", settings)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    assert cli(capsys, "verify", "--config", tmp_path / "whole/config.yaml")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_token": False}, "global_pool token needs a class token"),
        ({"rope_type": "cat", "num_heads": 4}, "multiple of 4, not 10"),
        ({"rope_type": "mixed"}, "rope_type must be one of none, cat, dinov3"),
        ({"reg_tokens": -1}, "whole number from 0"),
        ({"global_pool": "map", "attn_pool_num_heads": 3}, "not a multiple of attn_pool_num_heads"),
        ({"rope_type": "cat", "pos_embed": "none", "num_frames": 2}, "frames apart"),
        ({"lora": {"r": 8}}, "no key 'r'"),
        ({"lora": {"targets": ["qvk"]}}, "no target 'qvk'"),
    ],
)
def test_impossible_variants_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        VisionTransformer2D(**ROTARY | arguments)
