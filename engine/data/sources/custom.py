"""A user's own Dataset."""

from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ....models.errors import InputError
from ....models.parallel import host_generators_restored
from ...config import DataConfig
from ..labels import LabelKind, item_and_label
from ..splits import Splits, hold_out, number_names


def open_custom(data: DataConfig, kind: LabelKind) -> Splits:
    for name, dataset in (("train", data.train), ("val", data.val)):
        usable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if (not usable or isinstance(dataset, str | IterableDataset)) and (name == "train" or dataset is not None):
            raise InputError(
                f"data.source custom needs data.{name} to be a Dataset with a length, from the Python "
                "config that --config names"
            )
    train: Any = data.train
    names = data.classes or [str(name) for name in getattr(train, "classes", [])]
    if not names and kind == "numbers" and len(train):
        with host_generators_restored():
            count = np.asarray(item_and_label(train, 0, kind)[1]).size
        names = number_names(count)
    if not names and kind not in ("none", "any"):
        raise InputError("the Dataset has no `classes`: list their names in data.classes")
    if data.val is not None:
        return Splits(train, data.val, names)
    return Splits(*hold_out(train, np.zeros(len(train)), data.val_fraction), names)
