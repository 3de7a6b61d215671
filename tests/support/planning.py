"""The trainer's own step, measured, beside what the planner says of it."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils.data import TensorDataset

from vit2d.engine.config import load_config
from vit2d.engine.model_builder import ModelBuilder
from vit2d.engine.planning import Hardware, estimate_for
from vit2d.engine.training.optimization import Optimization
from vit2d.engine.training.setup import prepare
from vit2d.engine.training.step import accumulate_gradients
from vit2d.models.parallel import fsdp_groups, local
from vit2d.models.parallel.cpu import exchange

from .counting import peak_allocated, traced

CLASSES = 10


class Stepper:
    """On one batch of samples that are ready in memory."""

    def __init__(self, *settings):
        config = load_config(None, " ".join(settings).split())
        size, shape = config.train.batch_size, ModelBuilder.for_training(config).outline().architecture.sample_shape
        labels = torch.arange(size) % CLASSES
        if config.task.name == "segmentation":
            labels = torch.arange(size * shape[-2] * shape[-1]).view(size, *shape[-2:]) % CLASSES
        inputs = torch.randn(size, *shape, generator=torch.Generator().manual_seed(0))
        data = {"source": "custom", "train": TensorDataset(inputs, labels), "val_fraction": 0}
        data |= {"classes": list(map(str, range(CLASSES))), "workers": 0}
        self._experiment = prepare(load_config(None, " ".join(settings).split(), {"data": data, "recipe": "none"}))
        self.task_model = self._experiment.task_model
        self._config = self.task_model.builder.config
        self._optimization = Optimization(
            self.task_model.model, self._config, 1, 100, self.task_model.backbone_prefix, self.task_model.task
        )

    def step(self):
        batch, units = next(self._experiment.batches.between(1, 1)), fsdp_groups(self.task_model.model)
        accumulate_gradients(
            self.task_model, units, batch, self._config.train.accumulation, self._optimization.loss_factor
        )
        self._optimization.update(1, wants_norm=False)

    def peak_memory(self):
        """Of a step, on the rank where it is highest."""
        held = [*self.task_model.model.parameters(), *self._optimization.tensors().values()]
        with traced(profile_memory=True) as trace:
            self.step()
        return max(self.task_model.grid.world.collect(sum(local(t).nbytes for t in held) + peak_allocated(trace)))

    def estimate(self, hardware=None):
        hardware = hardware or Hardware.of(self._config.parallel, torch.device("cpu"), self.task_model.grid.world.size)
        return estimate_for(self.task_model.model, self._config, hardware)


@contextmanager
def counting_messages():
    """Yields a list of the bytes of the direct transport's messages. It does not see gloo's own all-reduce."""
    sent, post = [], exchange._post

    def counting(outgoing, incoming, group, tag):
        sent.append(sum(piece.nbytes for peer, piece in enumerate(outgoing) if peer != group.rank()))
        return post(outgoing, incoming, group, tag)

    with patch.object(exchange, "_post", counting):
        yield sent
