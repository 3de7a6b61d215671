"""Lists of options derive from the fields, and the few that cannot are checked against them."""

import inspect
import json
from dataclasses import fields

import pytest
import timm
import torch
from timm.models import VisionTransformer

from tests.support.variants import OF_BLOCKS, VARIANTS, other_values
from vit2d.engine.config import load_config
from vit2d.models import InputError
from vit2d.models.architecture import Architecture, BlockStyle, Role, options
from vit2d.models.checkpoint import Description
from vit2d.models.parallel import slots
from vit2d.models.preprocessing import Preprocessing
from vit2d.models.registry import outline
from vit2d.models.weights.formats import WRITERS

# Options and values that no entry of VARIANTS has, with the test file that covers each.
TESTED_ELSEWHERE = {
    "norm_eps": "weights/test_loading.py",
    "projection_dim": "weights/test_loading.py",
    "global_pool=token_avg": "weights/test_transformers.py",
    "cosine_head": "weights/test_transformers.py",
    "mask_token": "weights/test_settled.py",
    "dynamic_img_size": "test_token_split.py",
    "interpolate_antialias": "weights/test_settled.py",
    "interpolate_offset": "weights/test_settled.py",
}


def untried_values(field, variants):
    """Returns the values of a field that none of these variants has. Of a number, any but the default will do."""
    tried = [getattr(Architecture(**VARIANTS[name][1]), field.name) for name in variants]
    if all(value == field.default for value in tried):
        return {field.name}
    return {f"{field.name}={value}" for value in other_values(field) if value not in tried}


def test_every_option_is_compared_with_a_reference():
    """Otherwise a field could be stored and exported, and yet be read by no layer."""
    variant_fields = [field for field in fields(Architecture) if field.name in options(Role.VARIANT)]
    untried = set().union(*(untried_values(field, VARIANTS) for field in variant_fields))
    assert untried == TESTED_ELSEWHERE.keys(), "give a new option an entry in VARIANTS, in tests/support/variants.py"


@pytest.mark.parametrize("field", fields(BlockStyle), ids=lambda field: field.name)
def test_every_option_of_a_block_is_compiled_and_overlapped(field):
    assert not untried_values(field, OF_BLOCKS), "add its variant to OF_BLOCKS, in tests/support/variants.py"


def test_timms_names_are_timms():
    assert Architecture().timm_arguments().keys() <= inspect.signature(VisionTransformer).parameters.keys()


def test_files_record_only_what_differs_from_the_default():
    description = Description(Architecture(depth=2, img_size=(32, 64)), None, None)
    stored = json.loads(json.dumps(description.to_json()))
    assert stored["architecture"] == {"img_size": [32, 64], "depth": 2}
    assert Description.from_json(stored) == description


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        ("transformers", {"global_pool": "avg"}, "ViT, cannot have global_pool=avg"),
        ("transformers", {"projection_dim": 8}, "cannot have projection_dim=8"),
        ("timm", {"num_frames": 2}, "cannot have num_frames=2"),
        ("timm", {"rope_type": "cat", "proj_bias": False}, "its Eva cannot have proj_bias=False"),
        ("timm", {"global_pool": "token_avg"}, "cannot have global_pool=token_avg"),
        ("transformers", {"class_token": False, "global_pool": "map"}, "no classifier on such a SigLIP"),
        ("transformers", {"img_size": (32, 64)}, "crops images to a shape that is not square"),
        ("peft", {}, "no adapters"),
    ],
)
def test_an_exporter_refuses_what_it_does_not_list(target, arguments, message):
    with pytest.raises(InputError, match=message):
        WRITERS[target](Description(Architecture(**arguments), Preprocessing(), None))


@pytest.mark.parametrize("name", ["vit_large", "vit_large_finetune"])
def test_deit_iii_is_timms_model_and_drops_paths_alike_in_every_block(name):
    config = load_config(name)
    ours = outline(config.model.name, **config.model.overrides)
    with torch.device("meta"):
        theirs = timm.create_model("deit3_large_patch16_224", img_size=config.model.img_size)
    assert {slot.name: slot.layout.shape for slot in slots(ours)} == {
        k: v.shape for k, v in theirs.state_dict().items()
    }
    assert len({path.drop_prob for block in ours.blocks for path in (block.drop_path1, block.drop_path2)}) == 1
