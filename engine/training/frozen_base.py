"""What a run with a frozen body leaves out of its files, since its first weights still hold it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from ...models.checkpoint import MANIFEST, PINNED_BASE, Base, Checkpoint, Description
from ...models.parallel import saved_buffers, slots
from ...models.weights import fingerprint, require_same_base, slots_supplied_by
from ..build import TaskModel
from ..pretrained import load_pretrained
from .run_folder import link_or_copy


@dataclass(frozen=True)
class FrozenBase:
    """The weights that a run refers to, and the tensors that it leaves to them. Without a `base` there are none."""

    task_model: TaskModel
    base: Base | None = None
    left_out: frozenset[str] = frozenset()

    @classmethod
    def load(cls, task_model: TaskModel, resumed_from: Checkpoint | None, folder: Path) -> "FrozenBase":
        """Loads the config's weights, unless the checkpoint holds the whole model."""
        weights = task_model.builder.weights
        backbone = task_model.backbone
        world = task_model.grid.world
        recorded = resumed_from.manifest.description.base if resumed_from else None
        if resumed_from is not None and recorded is None:
            return cls(task_model)
        if resumed_from is not None and recorded is not None:
            assert weights is not None
            require_same_base(recorded, weights, str(resumed_from.folder), world)
        load_pretrained(task_model)
        if weights is None or weights.location is None or backbone is None:
            return cls(task_model)
        if recorded is None and backbone.architecture.lora is None and not task_model.options.freeze_backbone:
            return cls(task_model)
        supplied = {f"{task_model.backbone_prefix}{slot.name}" for slot in slots_supplied_by(weights, backbone)}
        # Whatever a checkpoint holds may have been trained, even if it is frozen now.
        left_out = frozenset(supplied - set(resumed_from.manifest.layouts if resumed_from else ()))
        settings = task_model.builder.config.model
        digest = recorded.fingerprint if recorded else fingerprint(weights.as_saved, world)
        location = weights.location
        if left_out and _belongs_to_a_run(Path(weights.origin)):
            location = world.on_first_rank_without_limit(partial(_pin, Path(weights.origin), folder))
        base = Base(location, digest, settings.ema, settings.prefix, list(settings.bf16_weights))
        return cls(task_model, base if left_out else None, left_out)

    def describe(self) -> Description:
        return replace(self.task_model.describe(), base=self.base)

    def own_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that are not left out, whole and in timm's shapes. Every rank calls this."""
        model = self.task_model.model
        parameters = {slot.name: slot.read() for slot in slots(model) if slot.name not in self.left_out}
        return parameters | {name: buffer.detach().cpu() for name, buffer in saved_buffers(model).items()}


def _belongs_to_a_run(origin: Path) -> bool:
    """Returns whether these weights are a run's, which prunes or replaces them as it goes on."""
    is_pinned = origin.parent.name == PINNED_BASE
    return is_pinned or (origin / MANIFEST).exists() or (origin.is_file() and (origin.parent / "checkpoints").is_dir())


def _pin(origin: Path, folder: Path) -> str:
    """Gives the run in `folder` its own copy of the weights, and returns where that is."""
    pinned = (folder / PINNED_BASE).absolute()
    if not origin.absolute().is_relative_to(pinned):
        link_or_copy(list(origin.iterdir()) if origin.is_dir() else [origin], pinned)
    return str(pinned)
