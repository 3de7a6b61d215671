"""Lists of options derive from the fields."""

import inspect
import json

import pytest
import timm
import torch
from timm.models import VisionTransformer

from vit2d.engine.config import load_config
from vit2d.models import InputError
from vit2d.models.architecture import Architecture
from vit2d.models.parallel import slots
from vit2d.models.preprocessing import Preprocessing
from vit2d.models.registry import outline
from vit2d.models.weights import Description
from vit2d.models.weights.formats import WRITERS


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
        ("transformers", {"img_size": (32, 64)}, "crops pictures to a shape that is not square"),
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
