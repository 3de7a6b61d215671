"""Building a task's data loaders: its `transform` on the host, and the rest of the augmentation on the device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..models import InputError
from ..models.parallel import host_generators_restored, reseed_host
from .build import TaskModel
from .config import AugmentConfig
from .data import (
    DamagedSample,
    DevicePolicy,
    DeviceTransform,
    Fields,
    Loader,
    Order,
    Sample,
    Samples,
    Scenes,
    Splits,
    Targets,
    TrainingWindows,
    Windows,
    WindowsInBlocks,
    at_most,
    gives_finished_inputs,
    source_for,
)
from .tasks import DenseTask, has_own_transform, knn_samples, targets_for

_MOST_TRIES_FOR_A_BLANK = 256
# Blending keeps the values of at most so many windows, and where possible at most so many bytes, by the device's type.
_MOST_WINDOWS_ACROSS = 32
_MOST_BLENDED_BYTES = {"cpu": 2**28, "cuda": 2**29}


@dataclass(frozen=True)
class EvalLoader:
    """The batches of one evaluation. For a dense task their samples are `windows`, several to an image."""

    batches: Loader
    samples: int
    windows: Windows | None = None
    blocks: WindowsInBlocks | None = None  # the order of the windows, if they are blended
    references: "EvalLoader | None" = None  # training samples, which `Task.remember` gets first

    def count(self, indices: np.ndarray) -> int:
        """Returns how many of the data's samples these indices stand for."""
        if self.windows is None or self.blocks is not None:
            return len(indices)
        return len(np.unique(self.windows.images_of(indices)))


def build_train_loader(
    task_model: TaskModel, samples: Samples, order: Order, window_counts: np.ndarray | None = None
) -> Loader:
    """Returns the loader of the training steps. With `window_counts`, `order` is of so many windows of each sample."""
    augment = task_model.config.augment
    if (augment.mixup or augment.cutmix) and not task_model.task.mixes:
        raise InputError(
            "augment.mixup and augment.cutmix are for classification, multilabel and Tasks that set `mixes`. "
            "Set both to 0."
        )
    fields = task_model.fields
    scenes = Scenes(samples, fields, task_model.names, task_model.setup.image_transform(True))
    read: Callable[[int], Sample] = scenes.whole
    if window_counts is not None:
        read = TrainingWindows(scenes, window_counts, cuts=not has_own_transform(task_model.task)).__getitem__
    return _build_loader(task_model, samples, read, fields, order, training=True)


def build_eval_loader(
    task_model: TaskModel, samples: Samples, labelled: bool = True, whole_batches: bool = True
) -> EvalLoader:
    """Returns a loader of the samples in order, in batches of the training's size or of one micro-batch of it."""
    config = task_model.config
    fields = task_model.fields if labelled else Fields()
    transform = task_model.setup.image_transform(False)
    scenes = Scenes(samples, fields, task_model.names, transform)
    batch_size = config.train.batch_size if whole_batches else micro_batch_size(task_model)
    build = partial(_build_loader, task_model, samples, training=False, predicting=not labelled)
    if transform.fit == "crop":
        return EvalLoader(build(scenes.whole, fields, Order(len(samples), batch_size)), len(samples))
    windows = Windows(scenes, config.data.window_overlap, task_model.grid.world)
    if not (windows.need_blending and isinstance(task_model.task, DenseTask)):
        return EvalLoader(build(windows.__getitem__, fields, Order(len(windows), batch_size)), len(samples), windows)

    grid = task_model.grid
    window_bytes = 4 * (len(task_model.names) + 1) * math.prod(transform.window_shape)
    most_across = min(_MOST_WINDOWS_ACROSS, _MOST_BLENDED_BYTES[grid.device.type] // window_bytes)
    blocks = WindowsInBlocks(windows, grid.batch_axis.size, micro_batch_size(task_model), most_across)
    batches = build(blocks.__getitem__, Fields(), Order(len(blocks), blocks.batch_size))
    return EvalLoader(batches, len(samples), windows, blocks)


def build_validation_loader(task_model: TaskModel, splits: Splits) -> EvalLoader:
    """Returns the loader of the scored samples. For a task that learns features, it has labelled references."""
    loader = build_eval_loader(task_model, splits.val)
    if not type(task_model.task).learns_features or not task_model.names:
        return loader
    references = at_most(splits.train, knn_samples(task_model.config))
    return replace(loader, references=build_eval_loader(task_model, references, whole_batches=False))


def micro_batch_size(task_model: TaskModel) -> int:
    """Returns how many samples all rows together may run at once."""
    train = task_model.config.train
    return math.ceil(train.batch_size / train.accumulation)


def _build_loader(
    task_model: TaskModel,
    samples: Samples,
    read: Callable[[int], Sample],
    fields: Fields,
    order: Order,
    training: bool,
    predicting: bool = False,
) -> Loader:
    task = task_model.task
    config = task_model.config
    architecture = task_model.architecture
    if source_for(config.data.source).is_video and not architecture.num_frames:
        raise InputError(f"data.source {config.data.source} needs a video model: set model.num_frames")
    # It is looked up on the class, since a Task may keep a torchvision transform in `self.transform`.
    transform = type(task).transform(task, replace(task_model.setup, predicting=predicting), training)
    if not callable(transform):
        raise InputError(f"{type(task).__name__}.transform should return a function from a sample to a sample")

    def read_transformed(index: int) -> tuple[Tensor, Targets]:
        return _inputs_and_targets(transform(read(index)), type(task).__name__)

    are_tensors = gives_finished_inputs(samples)
    augment = config.augment if training else AugmentConfig()
    if are_tensors or has_own_transform(task):  # a tensor is used as it is, and each view of an own transform is erased
        augment = augment.model_copy(update={"random_erasing": 0})
    seed = config.seed if training else 0
    grid = task_model.grid
    preprocessing = task_model.preprocessing
    policy = None
    if task_model.setup.image_transform(training).as_bytes and not are_tensors:
        policy = DevicePolicy.of(architecture, preprocessing, augment, grid.device)
    device_transform = DeviceTransform(preprocessing, architecture.image_shape, grid.device, augment, seed, policy)
    with host_generators_restored():
        blank = _blank_sample(task_model, read_transformed, fields, order.size, training, are_tensors)
    return Loader(read_transformed, blank, order, grid, config.data, device_transform, training, seed)


def _inputs_and_targets(sample: Sample, task_name: str) -> tuple[Tensor, Targets]:
    """Returns a transformed sample's `image`, and its other fields as tensors."""
    if not isinstance(sample, dict) or not isinstance(sample.get("image"), Tensor):
        raise InputError(f"the function of {task_name}.transform should return a dict whose `image` is a tensor")
    tensors = {}
    for name, value in sample.items():
        if not isinstance(value, Tensor | np.ndarray | np.generic | int | float):
            raise InputError(
                f"the function of {task_name}.transform gives '{name}' as a {type(value).__name__}. A batch holds "
                "tensors: convert it, or leave it out."
            )
        tensors[name] = torch.as_tensor(value)
    return tensors.pop("image"), tensors


def _blank_sample(
    task_model: TaskModel,
    read: Callable[[int], tuple[Tensor, Targets]],
    fields: Fields,
    count: int,
    training: bool,
    are_tensors: bool,
) -> tuple[Tensor, Targets]:
    """Returns the stand-in for a damaged sample. It also shows a rank without samples what the others' look like."""
    task = task_model.task
    architecture = task_model.architecture
    as_bytes = task_model.setup.image_transform(training).as_bytes and not are_tensors
    image = torch.zeros(architecture.sample_shape, dtype=torch.uint8 if as_bytes else torch.float32)
    if not count:
        return image, {}
    values = {field.key: field.blank(task_model.names, architecture.sample_shape[1:]) for field in fields}
    if not has_own_transform(task) and all(value is not None for value in values.values()):
        is_unlabelled = len(fields) < len(task_model.fields)
        return image, {} if is_unlabelled else targets_for(task, values)

    # Only a real sample shows what the Task makes of it.
    for index in range(min(count, _MOST_TRIES_FOR_A_BLANK)):
        reseed_host("blank", index)
        try:
            inputs, targets = read(index)
        except DamagedSample as damage:
            if not task_model.config.data.skip_damaged:
                raise damage.refusal() from None
            problem = damage
        else:
            return torch.zeros_like(inputs), targets
    raise InputError(f"none of the first {index + 1} samples can be read: {problem}")
