"""The auto-augment policies that run on the device, against timm's own on PIL images, with the same draws."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image
from sklearn.datasets import load_sample_images

from vit2d.engine.config import AugmentConfig, load_config
from vit2d.engine.data import DevicePolicy
from vit2d.engine.data.augment import create_policy
from vit2d.engine.training.setup import prepare
from vit2d.models.architecture import Architecture
from vit2d.models.parallel import reseed_host
from vit2d.models.preprocessing import Preprocessing

SAMPLES = 120
CPU = torch.device("cpu")


def both_results(name, channels, interpolation):
    model = Architecture(img_size=(48, 64), patch_size=8, in_chans=channels)
    preprocessing = Preprocessing(interpolation=interpolation).for_channels(channels)
    photograph = Image.fromarray(load_sample_images().images[1]).resize((64, 48))
    photograph = photograph.convert("RGB" if channels == 3 else "L")
    timms = create_policy(name, model, preprocessing)
    ours = DevicePolicy.of(model, preprocessing, AugmentConfig(auto_augment=name), CPU)
    expected = []
    drawn = []
    for sample in range(SAMPLES):
        reseed_host(sample)
        expected.append(vision.pil_to_tensor(timms(photograph)))
        reseed_host(sample)
        drawn.append(ours.draw())
    found = vision.pil_to_tensor(photograph).repeat(SAMPLES, 1, 1, 1)
    ours.apply_(found, drawn)
    return (found.float() - torch.stack(expected)).abs(), drawn


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_each_operation_is_within_rounding_of_pillows(channels, interpolation):
    errors, drawn = both_results("rand-m9-n1-p1-mstd0.5-inc1", channels, interpolation)
    kinds = [operations[0].kind for operations in drawn]
    assert len(set(kinds)) == 8
    for error, kind in zip(errors, kinds, strict=True):
        if kind in ("table", "shift", "equalize"):
            assert error.max() == 0, kind
        elif kind == "warp":  # Pillow's cubic is a little sharper than torch's
            assert error.mean() < (1.5 if interpolation == "bicubic" else 0.6)
        else:
            assert error.max() <= 2, kind


@pytest.mark.parametrize("name", ["rand-m9-n3-mstd0.5-inc1", "v0", "original"])
def test_operations_follow_each_other_in_timms_order(name):
    errors, drawn = both_results(name, 3, "bilinear")
    assert max(map(len, drawn)) >= 2
    assert np.quantile(errors.mean((1, 2, 3)), 0.95) < 2


@pytest.mark.parametrize("settings", [{"auto_augment": "3a"}, {"auto_augment": "v0", "color_jitter": 0.3}])
def test_the_host_keeps_what_the_device_cannot_do(settings):
    assert DevicePolicy.of(Architecture(), Preprocessing(), AugmentConfig(**settings), CPU) is None


def test_the_loader_applies_the_policy_once(tmp_path, monkeypatch):
    def first_batch():
        settings = "augment.auto_augment=rand-m9-n1-p1 parallel.grid=1x1 parallel.device=cpu data.workers=0"
        batches = prepare(load_config("quickstart.yaml", [*settings.split(), f"output={tmp_path}"])).batches
        return batches.device_transform.policy, next(batches.between(1, 1)).inputs

    policy, on_device = first_batch()
    for module in ("transforms", "device_policy"):
        monkeypatch.setattr(f"vit2d.engine.data.{module}.runs_on_device", lambda *_: False)
    no_policy, on_host = first_batch()
    assert policy is not None
    assert no_policy is None
    assert (on_device - on_host).abs().mean() < 0.02 * on_host.std()
