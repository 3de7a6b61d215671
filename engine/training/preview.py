"""What `vit2d data` shows: a config's data as a run would read it."""

import math
from dataclasses import dataclass
from pathlib import Path

from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig, Config
from ..data import (
    EveryWindow,
    ImageTransform,
    Samples,
    Scenes,
    TrainingWindows,
    TransformedSamples,
    unreadable_samples,
    write_sheet,
)
from ..model_builder import join_world
from ..tasks import task_for
from .changes import changed_since
from .data_summary import as_text, data_lines
from .setup import run_to_continue
from .training_data import TrainingData, open_training_data

_MAX_NAMES = 1000
_FEWEST_WINDOWS = 24  # so that a few scenes fill the sheet


@dataclass(frozen=True)
class Preview:
    """The training data, without a model. A Task's own `transform` needs the model, and so is not applied."""

    data: TrainingData
    preprocessing: Preprocessing

    @classmethod
    def of(cls, config: Config) -> "Preview":
        """Opens the data in this one process and on the CPU, whatever grid the config is for."""
        alone = config.parallel.model_copy(update={"grid": None, "token_split": "auto", "device": "cpu"})
        config = config.model_copy(update={"parallel": alone})
        world = join_world(config)
        continued, resumed = run_to_continue(config, world)
        if resumed is None or changed_since(resumed.manifest, continued):  # then it is shown as a new run
            continued = config
            resumed = None
        task = task_for(config.task)
        data = open_training_data(continued, world, task, resumed)
        channels = data.builder.outline().architecture.in_chans
        return cls(data, data.builder.preprocessing(data.splits.preprocessing, channels, data.builder.fit(task)))

    def summary(self) -> str:
        return as_text(data_lines(self.data, self.preprocessing, _MAX_NAMES))

    def unreadable_samples(self) -> list[str]:
        """Returns a line for each sample that cannot be read.

        Samples are read as in evaluation, which decodes all of an image, where a training crop may not need to.
        """
        splits = self.data.splits
        problems = unreadable_samples(self._all_pixels(splits.train), "checking training")
        return problems + unreadable_samples(self._all_pixels(splits.val), "checking validation")

    def write_sheet(self, file: Path) -> None:
        """Draws training samples as the model gets them, but for mixup and CutMix."""
        config = self.data.builder.config
        scenes = self._scenes(self.data.splits.train, config.augment)
        counts = self.data.window_counts
        samples = TransformedSamples(
            scenes,
            None if counts is None else TrainingWindows(scenes, counts * math.ceil(_FEWEST_WINDOWS / counts.sum())),
        )
        write_sheet(samples, self.data.splits.coding, config.seed, file)

    def _all_pixels(self, samples: Samples) -> Samples:
        scenes = self._scenes(samples, None)
        return TransformedSamples(scenes) if self.data.window_counts is None else EveryWindow(scenes)

    def _scenes(self, samples: Samples, augment: AugmentConfig | None) -> Scenes:
        builder = self.data.builder
        architecture = builder.outline().architecture
        fit = builder.fit(self.data.task)
        transform = ImageTransform(architecture, self.preprocessing, builder.config.data, augment, fit=fit, erases=True)
        return Scenes(samples, self.data.fields, self.data.splits.classes, transform)
