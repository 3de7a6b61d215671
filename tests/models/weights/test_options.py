"""Every field of Architecture is stored, is read from other programs' files, and is exported or refused."""

import json
from dataclasses import fields, replace
from typing import Literal, get_args, get_origin

import pytest
import timm
import torch

from vit2d.models import Grid, InputError, VisionTransformer2D
from vit2d.models.architecture import Architecture, Role, options
from vit2d.models.checkpoint import Description, upgrade
from vit2d.models.preprocessing import Preprocessing
from vit2d.models.weights import describe, open_weights
from vit2d.models.weights.arguments import resolve_arguments
from vit2d.models.weights.contents import LazyTensor, Source, Weights
from vit2d.models.weights.detection import detect_architecture
from vit2d.models.weights.formats import WRITERS
from vit2d.models.weights.formats.timm_family.introspection import fields_without_keys
from vit2d.models.weights.load import state_dict_slots
from vit2d.models.weights.open import convert

SMALL = {"img_size": 8, "patch_size": 4, "num_classes": 3, "embed_dim": 16, "depth": 1, "num_heads": 2}
# A value to try, for each field that is neither a flag nor a Literal.
VALUES = {
    "img_size": 12,
    "patch_size": 2,
    "in_chans": 1,
    "num_classes": 0,
    "embed_dim": 24,
    "depth": 2,
    "num_heads": 4,
    "mlp_ratio": 2.0,
    "act_layer": "gelu_tanh",
    "init_values": 0.5,
    "norm_eps": 1e-5,
    "num_frames": 2,
    "tubelet_size": 2,
    "projection_dim": 8,
    "quantization": "int8",
    "reg_tokens": 2,
    "rope_temperature": 100.0,
    "rope_grid_offset": 1.0,
    "ref_feat_shape": (3, 3),
    "fc_norm": True,
    "attn_pool_num_heads": 4,
    "attn_pool_mlp_ratio": 2.0,
    "interpolate_offset": 0.1,
    "lora": {"rank": 2},
    "patch_drop_rate": 0.1,
    **dict.fromkeys(("drop_rate", "attn_drop_rate", "drop_path_rate", "pos_drop_rate", "mlp_drop_rate"), 0.1),
}
ROTARY = {"rope_type": "cat"}
# What else must be set for a field to have an effect.
CONTEXT = {
    "class_token": {"global_pool": "avg"},
    "pool_include_prefix": {"global_pool": "avg"},
    "tubelet_size": {"num_frames": 2},
    "attn_only_layer_scale": {"init_values": 0.5},
    "attn_pool_num_heads": {"global_pool": "map"},
    "attn_pool_mlp_ratio": {"global_pool": "map"},
    "rope_temperature": ROTARY,
    "rope_grid_offset": ROTARY,
    "rope_grid_indexing": ROTARY,
    "rope_rotate_half": ROTARY,
    "ref_feat_shape": ROTARY,
}
# No format but vit2d's has a model with these.
ONLY_IN_VIT2D = {"num_frames", "tubelet_size", "cosine_head"}
# These leave the function at the model's own image size as it is, so a format may do without them.
WITHOUT_EFFECT = {
    "no_embed_class",
    "qkv_fused",
    "mask_token",
    "dynamic_img_size",
    "interpolate_antialias",
    "interpolate_offset",
}
FUNCTION_FIELDS = list(options(Role.SIZE, Role.INPUT, Role.VARIANT))


def variants(name):
    """Returns a small architecture, and copies of it with other values of one field."""
    field = next(field for field in fields(Architecture) if field.name == name)
    if get_origin(field.type) is Literal:
        values = [value for value in get_args(field.type) if value != field.default]
    elif isinstance(field.default, bool):
        values = [not field.default]
    else:
        assert name in VALUES, f"add a value of {name} to VALUES"
        values = [VALUES[name]]
    base = Architecture(**SMALL | CONTEXT.get(name, {}))
    return base, [replace(base, **{name: value}) for value in values]


def shapes_of(spec):
    model = VisionTransformer2D(grid=Grid(device="meta"), **vars(spec))
    return {slot.name: slot.layout.shape for slot in state_dict_slots(model)}


def exported_and_read_back(spec, target):
    """Returns the architecture that the format's own files state, without the header that vit2d adds."""
    plan = WRITERS[target](Description(spec, Preprocessing().for_channels(spec.in_chans), None))
    state = plan.convert_state({name: torch.ones(shape) for name, shape in shapes_of(spec).items()})
    files = json.loads(json.dumps(plan.files))
    tensors = {name: LazyTensor.of(tensor) for name, tensor in state.items()}
    source = Source(target, tensors, config=files["config.json"], processor=files.get("preprocessor_config.json", {}))
    _, arguments = resolve_arguments(convert(source, None), {})
    return Architecture(**arguments)


@pytest.fixture(scope="module")
def read_from_timm_names():
    """The fields that are read off a timm model with rotary positions and attention pooling."""
    name = "vit_pe_core_tiny_patch16_384"
    with torch.device("meta"):
        return fields_without_keys(name, timm.create_model(name, depth=1)).keys()


@pytest.mark.parametrize("name", options())
def test_a_field_is_stored_and_a_release_without_it_asks_for_an_upgrade(monkeypatch, name):
    description = Description(variants(name)[1][0], None, None)
    stored = json.loads(json.dumps(description.to_json()))
    assert Description.from_json(stored) == description
    earlier_options = {other: option for other, option in options().items() if other != name}
    monkeypatch.setattr(upgrade, "options", lambda: earlier_options)
    with pytest.raises(InputError, match=rf"set {name}, .*upgrade vit2d"):
        Description.from_json(stored)


@pytest.mark.parametrize("name", [name for name in FUNCTION_FIELDS if name not in ONLY_IN_VIT2D])
def test_a_field_is_detected_from_keys_or_read_from_a_timm_name(read_from_timm_names, name):
    base, changed = variants(name)
    for spec in changed:
        shapes = shapes_of(spec)
        if shapes == shapes_of(base):
            is_read = name in read_from_timm_names or name in WITHOUT_EFFECT
            assert is_read, f"{name} leaves no key: add it to fields_without_keys, or to ONLY_IN_VIT2D"
            continue
        weights = Weights("timm", {key: LazyTensor.zeros(*shape) for key, shape in shapes.items()})
        detect_architecture(weights, name)
        detected = weights.assumed | weights.known_fields
        assert name in detected, f"{name} changes the state dict: add it to detection.py"
        rebuilt = replace(base, **detected)
        assert shapes_of(rebuilt) == shapes
        if name not in read_from_timm_names:
            assert name not in spec.differs_from(rebuilt)


@pytest.mark.parametrize("name", FUNCTION_FIELDS)
def test_each_format_writes_a_field_or_refuses_it(name):
    base, changed = variants(name)
    for spec in changed:
        has_effect = name in spec.differs_from(base)
        assert has_effect != (name in WITHOUT_EFFECT), f"the writers cannot see {name}: does it need a CONTEXT?"
        # vit2d's format stores every field, and PEFT's is refused wherever timm's is.
        for target in sorted(WRITERS.keys() - {"vit2d", "peft"}):
            try:
                WRITERS[target](Description(spec, Preprocessing(), None))
            except InputError:
                if target == "timm":
                    with pytest.raises(InputError):
                        WRITERS["peft"](Description(replace(spec, lora={"rank": 2}), Preprocessing(), None))
                continue
            assert spec.differs_from(exported_and_read_back(spec, target)) == [], f"{target} drops it"


def test_export_knows_every_field_that_changes_only_the_storage():
    """The writers do not see these. `export` sets each, so a new one needs a line there."""
    assert options(Role.STORAGE).keys() == {"quantization", "lora"}


def test_choosing_arguments_leaves_the_weights_alone():
    spec = Architecture(**SMALL | {"img_size": (8, 12), "embed_dim": 192})
    weights = open_weights({name: torch.ones(shape) for name, shape in shapes_of(spec).items()})
    before = describe(weights)
    resolved, _ = resolve_arguments(weights, {"img_size": (8, 12)})
    assert resolved.position_grid == (1, 2, 3)
    assert len(resolved.notes) == 2
    assert weights.position_grid is None
    assert describe(weights) == before
