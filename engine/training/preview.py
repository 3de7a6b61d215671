"""The data, and the way in which training would read it."""

from dataclasses import dataclass

from ..config import Config
from ..data import Reading, gives_finished_inputs
from ..model_builder import join_world
from ..tasks import task_for
from .changes import changed_since
from .data_summary import as_text, data_lines
from .setup import run_to_continue
from .training_data import TrainingData, open_training_data

_MOST_NAMES = 1000


@dataclass(frozen=True)
class Preview:
    data: TrainingData
    reading: Reading

    @classmethod
    def of(cls, config: Config) -> "Preview":
        """In this one process and on the CPU, whatever grid the config is for."""
        alone = config.parallel.model_copy(update={"grid": None, "token_split": "auto", "device": "cpu"})
        config = config.model_copy(update={"parallel": alone})
        world = join_world(config)
        continued, resumed = run_to_continue(config, world)
        if resumed is None or changed_since(resumed.manifest, continued):  # then it is shown as a new run
            continued, resumed = config, None
        data = open_training_data(continued, world, task_for(config.task).labels, resumed)
        config = data.builder.config
        splits, spec = data.splits, data.builder.outline().architecture
        preprocessing = data.builder.preprocessing(splits.preprocessing, spec.in_chans)
        is_finished = config.data.source == "custom" and gives_finished_inputs(splits.train)
        resizes = config.data.fit == "resize"
        return cls(
            data, Reading(spec, preprocessing, config.data, splits.classes, resizes, config.augment, is_finished)
        )

    def summary(self) -> str:
        return as_text(data_lines(self.data, self.reading.preprocessing, _MOST_NAMES))
