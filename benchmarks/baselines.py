"""What each task's shipped config scores without looking at the image: python -m benchmarks.baselines

Arguments such as data.root=PATH apply to every config.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vit2d.engine.config import load_config
from vit2d.engine.data import Batch
from vit2d.engine.inference import evaluate
from vit2d.engine.monitoring import score_text
from vit2d.engine.training.setup import Experiment, prepare
from vit2d.models.tokens import select_tokens

Answer = Callable[..., Tensor]  # takes what the task gives its model


def _mean(experiment: Experiment, values: Callable[[Batch], Tensor]) -> Tensor:
    """Returns the mean of `values` over the training samples."""
    total = sum(values(batch).double().sum(0) for batch in experiment.batches.one_epoch())
    return torch.as_tensor(total / experiment.batches.order.size).float()


def _always(outputs: Tensor) -> Answer:
    """Returns the answer that is the same for every image."""
    return lambda images: outputs.expand(len(images), *outputs.shape)


def tag_frequencies(experiment: Experiment) -> Answer:
    return _always(_mean(experiment, lambda batch: batch.targets["label"]).logit(eps=1e-6))


def mean_numbers(experiment: Experiment) -> Answer:
    return _always(torch.zeros(len(experiment.task_model.names)))  # they are standardised


def class_frequencies_at_each_pixel(experiment: Experiment) -> Answer:
    classes = torch.arange(len(experiment.task_model.names))[:, None, None]
    return _always(_mean(experiment, lambda batch: batch.targets["mask"][:, None] == classes).clamp(min=1e-6).log())


def mean_image(experiment: Experiment) -> Answer:
    size = experiment.task_model.architecture.patch_size
    patches = _mean(experiment, lambda batch: batch.inputs).unfold(1, size, size).unfold(2, size, size)
    patches = patches.movedim(0, -1).flatten(2).flatten(0, 1)
    visible: Any = experiment.task_model.model.visible
    return lambda images, order: select_tokens(_always(patches)(images), order[:, visible:])


def class_frequencies(experiment: Experiment) -> Answer:
    classes = torch.arange(len(experiment.task_model.names))
    return _always(_mean(experiment, lambda batch: batch.targets["label"][:, None] == classes).log())


BASELINES = {
    "multilabel.yaml": tag_frequencies,
    "regression.yaml": mean_numbers,
    "segmentation.yaml": class_frequencies_at_each_pixel,
    "mae.yaml": mean_image,
    "few_labels.yaml": class_frequencies,
}


class _BlindModel(nn.Module):
    """Takes the model's place, so that the task treats its answers as it treats a model's."""

    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self._answer = answer

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._answer(*inputs)


def scores(name: str, assignments: Sequence[str] = ()) -> dict[str, float]:
    """Returns the validation scores of the baseline for the shipped config with this name."""
    experiment = prepare(load_config(name, assignments))
    task_model = replace(experiment.task_model, model=_BlindModel(BASELINES[name](experiment)))
    evaluation = evaluate(task_model, experiment.validation)
    assert evaluation is not None
    return evaluation.scores


if __name__ == "__main__":
    for name, baseline in BASELINES.items():
        found = scores(name, sys.argv[1:])
        print(f"{name}, {baseline.__name__}:", "  ".join(score_text(*score) for score in found.items()))
