"""The check for keys that are set and would have no effect."""

from operator import attrgetter

from ...models import InputError
from ..config import Config
from ..data import Fields, unused_data_keys
from ..tasks import Task
from .optimizers import OPTIMIZERS

_DENSE_KEYS = ("data.window_overlap", "data.mask_values", "data.ignore_value", "data.rare_class_windows")
_DENSE_FITS = ("windows", "resize")
_IMAGE_AUGMENTATION_KEYS = (
    "augment.crop",
    "augment.hflip",
    "augment.vflip",
    "augment.quarter_turns",
    "augment.color_jitter",
    "augment.auto_augment",
    "augment.random_erasing",
)
_MOMENTUM_KEYS = ("optimizer.momentum", "optimizer.nesterov")


def refuse_unused_keys(config: Config, task: Task, has_finished_inputs: bool) -> None:
    """Raises InputError for the first key that is set and that this run would not read.

    A key at its default passes, and so does one from a shipped config, which also serves as a base for other jobs.
    """
    defaults = Config.model_construct()
    for key, reason in _unused_keys(config, task, has_finished_inputs).items():
        value_in = attrgetter(key)
        if value_in(config) != value_in(defaults) and key not in config.provenance.shipped:
            raise InputError(f"{key} would have no effect: {reason}. Leave it out.")


def _unused_keys(config: Config, task: Task, has_finished_inputs: bool) -> dict[str, str]:
    """Returns the dotted keys that this run would not read, each with the reason."""
    reasons = dict(unused_data_keys(config.data))
    if Fields.of(task.labels).main.is_dense:
        if config.data.crop_pct != 1:
            reasons["data.crop_pct"] = "segmentation does not crop"
        if config.data.fit not in _DENSE_FITS:
            reasons["data.fit"] = "segmentation takes windows or resize"
        if config.data.fit == "resize":
            reasons["data.rare_class_windows"] = "data.fit resize shows whole images"
    else:
        reasons |= dict.fromkeys(_DENSE_KEYS, "it is for segmentation")
        if config.data.fit in _DENSE_FITS:
            reasons["data.fit"] = f"{config.data.fit} is for segmentation, and this task takes crop, squash or pad"
        if has_finished_inputs:
            reason = "the Dataset gives float tensors, which are used as they are"
            reasons |= dict.fromkeys(_IMAGE_AUGMENTATION_KEYS, reason)
    reasons |= type(task).unused_keys
    if not OPTIMIZERS[config.optimizer.name].takes_momentum:
        reasons |= dict.fromkeys(_MOMENTUM_KEYS, "it is for sgd and muon")
    return reasons
