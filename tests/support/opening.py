"""Opens data as a run does, and follows a refusal's own lines."""

import pytest
import yaml

from vit2d.engine.config import DataConfig
from vit2d.engine.data import Fields, Unsettled, open_data
from vit2d.engine.data.splits import Splits
from vit2d.models.checkpoint import SplitRecord
from vit2d.models.parallel import World


def opened(kind="class", record=None, scored="val", **settings) -> Splits:
    return open_data(DataConfig(**settings), World(), Fields.of(kind), settled=record, scored=scored)


def record_of(splits):
    keys = (
        "folders",
        "is_strict",
        "reading",
        "val_files",
        "val_fingerprint",
        "groups_rows",
        "val_groups",
        "shares_images",
    )
    return SplitRecord(len(splits.train), splits.fingerprint, **{key: getattr(splits, key) for key in keys})


def offered(kind="class", **settings):
    """The choices of a refusal, parsed from the lines that it prints."""
    with pytest.raises(Unsettled) as refusal:
        opened(kind, **settings)
    return [yaml.safe_load(block) for block in str(refusal.value).split("config:\n")[1].split("\n# or\n")]


def images_of(samples):
    return [samples[index]["image"] for index in range(len(samples))]
