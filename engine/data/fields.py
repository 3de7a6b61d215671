"""The kinds of label that a task can ask the data for."""

from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ...models.errors import InputError
from ...models.parallel import World, generator_for, host_generators_restored, reseed_host
from .decode.files import DamagedSample
from .decode.masks import IGNORED, as_mask
from .splits import Samples, known_labels

LabelKind = Literal["class", "tags", "numbers", "mask", "none", "any"]
LABEL_KINDS: tuple[LabelKind, ...] = get_args(LabelKind)
# Of a Dataset, whose labels cost a decoding each. A mean or a share of pixels needs no more.
_MOST_READ = {"numbers": 4096, "mask": 1024}


def item_and_label(samples: Samples, index: int, kind: LabelKind) -> tuple[Any, Any]:
    sample: Any = samples[index]
    is_sequence = isinstance(sample, tuple | list)
    if kind == "none":
        return sample[0] if is_sequence and sample else sample, None
    if not is_sequence or len(sample) != 2:
        raise InputError(f"a Dataset should give (image, label) or a dict, and sample {index} is neither")
    return sample[0], sample[1]


def checked_label(kind: LabelKind, label: Any, names: list[str], index: int) -> Any:
    """What a task's `targets` gets: a class's index, a 0 or 1 for each tag, numbers, or a class for each pixel."""
    if kind == "class":
        if not hasattr(label, "__index__") or np.asarray(label).size != 1 or not 0 <= label < len(names):
            raise InputError(f"sample {index} has the label {label!r}, which is not from 0 to {len(names) - 1}")
        return torch.tensor(int(label))
    if kind == "mask":
        return torch.from_numpy(as_mask(label, len(names), index))
    if kind == "tags":
        if isinstance(label, list | tuple | set) and all(isinstance(tag, str) and tag in names for tag in label):
            label = [name in label for name in names]
        flags = _numbers(label)
        if flags is None or len(flags) != len(names) or not ((flags >= 0) & (flags <= 1)).all():
            wanted = f"a 0 or 1 for each of the {len(names)} tags, or a list of their names"
            raise InputError(f"sample {index} has the label {label!r}, and should have {wanted}")
        return flags.float()
    if kind == "numbers":
        numbers = _numbers(label)
        if numbers is None or len(numbers) != len(names) or not numbers.isfinite().all():
            raise InputError(f"sample {index} has the label {label!r}, and should have {len(names)} finite numbers")
        return numbers
    return label


def blank_label(kind: LabelKind, names: list[str], image_shape: tuple[int, int]) -> Tensor | None:
    return {
        "class": torch.tensor(0),
        "tags": torch.zeros(len(names)),
        "numbers": torch.zeros(len(names), dtype=torch.float64),
        "mask": torch.full(image_shape, IGNORED, dtype=torch.int16),
    }.get(kind)


def read_labels(samples: Samples, kind: LabelKind, names: list[str], world: World) -> np.ndarray:
    """A row for each sample; of a mask, its pixels in each class. All ranks call this, and share the reading."""
    if (known := known_labels(samples)) is not None:
        return known
    indices = np.sort(generator_for("labels").permutation(len(samples))[: _MOST_READ.get(kind)]).tolist()

    def read(index: int) -> np.ndarray:
        reseed_host("labels", index)
        try:
            label = checked_label(kind, item_and_label(samples, index, kind)[1], names, index).numpy()
        except DamagedSample as error:
            raise InputError(str(error)) from None
        return np.bincount(label[label != IGNORED], minlength=len(names)) if kind == "mask" else label

    with host_generators_restored():
        return np.stack(world.share_out(read, indices))


def _numbers(label: Any) -> Tensor | None:
    try:
        return torch.from_numpy(np.array(label, dtype=np.float64).reshape(-1))
    except (TypeError, ValueError):
        return None
