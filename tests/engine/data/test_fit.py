"""How long images reach the model's shape."""

import numpy as np
import pytest
from PIL import Image

from tests.support.runs import train
from vit2d.engine.config import load_config
from vit2d.engine.data import TransformedSamples
from vit2d.engine.training import Preview
from vit2d.models import InputError, load_model


def strips(root, width):
    """Black images with a white square at the left end."""
    for number in range(4):
        pixels = np.full((12, width, 3), number, np.uint8)
        pixels[:, : width // 3] = 255
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / "ab"[number % 2] / f"{number}.png")
    return {"source": "folder", "root": root, "val_fraction": 0}


def preview(tmp_path, data):
    given = {"model": {"name": "vit_micro_2d_patch4_8"}, "data": data, "output": tmp_path / "run"}
    return Preview.of(load_config(None, given=given))


@pytest.mark.parametrize(("fit", "white_rows"), [(None, {8}), ("squash", {8}), ("pad", {1, 2}), ("crop", {0})])
def test_the_end_of_a_strip_is_seen_in_training_and_validation(tmp_path, fit, white_rows):
    found = preview(tmp_path, strips(tmp_path / "data", 72) | ({"fit": fit} if fit else {}))
    for augment in (None, found.data.builder.config.augment):
        samples = TransformedSamples(found._scenes(found.data.splits.train, augment))
        for index in range(4):
            assert int((samples[index]["image"][0, :, 0] > 1.5).sum()) in white_rows


def test_ordinary_images_are_still_cropped_and_the_weights_record_the_fit(tmp_path):
    data = strips(tmp_path / "data", 18)
    assert not preview(tmp_path, data).preprocessing.squash
    train(tmp_path / "padded", "train.max_steps=1", data=data | {"fit": "pad"})
    assert load_model(tmp_path / "padded")[1].preprocessing.border
    with pytest.raises(InputError, match="takes crop, squash or pad"):
        preview(tmp_path, data | {"fit": "windows"})
