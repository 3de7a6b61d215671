"""`setup.backbone`: making the ViTs that a Task asks for."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

from torch import nn

from ..models import Grid, InputError, VisionTransformer2D
from ..models.weights import fingerprint, load_opened
from .config import ModelConfig
from .model_builder import ModelBuilder
from .monitoring import log
from .tasks import Pretrained


@dataclass
class BackboneFactory:
    """Builds a ViT on the grid at each call, with the run's precision, sharding, recomputation and compilation.

    Without `weights` it is the config's ViT, and gets the config's weights after `Task.build`. The first of those is
    *the* backbone, which `train.freeze`, layer decay and exports go by. With `weights`, it is the model that those were
    made for, and has them at once.
    """

    builder: ModelBuilder
    grid: Grid
    from_config: list[VisionTransformer2D] = field(default_factory=list)
    from_own_weights: list[VisionTransformer2D] = field(default_factory=list)

    def __call__(self, *, weights: Any = None, **overrides: Any) -> VisionTransformer2D:
        if weights is not None:
            self.from_own_weights.append(self._pretrained(str(weights), overrides))
            return self.from_own_weights[-1]
        backbone = self.builder.of_a_vit().create(self.grid, **overrides)
        vars(backbone)["__deepcopy__"] = _refuse_copy
        self.from_config.append(backbone)
        return backbone

    def finish(self, model: nn.Module, task_name: str) -> VisionTransformer2D | None:
        """Checks the model that `Task.build` gave, and returns its backbone, if it holds one."""
        for backbone in self.from_config:
            del vars(backbone)["__deepcopy__"]
        modules = set(model.modules())
        held = [backbone for backbone in self.from_config if backbone in modules]
        if held and len(held) < len(self.from_config):
            raise InputError(
                f"{task_name}.build makes a second backbone and leaves it out of the model, so it would be neither "
                "loaded nor saved. Keep it in the model that `build` returns, or name its own `weights=`."
            )
        return held[0] if held else None

    def describe(self, weights: str) -> Pretrained:
        builder = self._builder_for(weights)
        opened = builder.weights
        assert opened is not None
        return Pretrained(
            builder.outline().architecture,
            opened.preprocessing,
            opened.class_names,
            opened.task["name"] if opened.task else None,
            partial(fingerprint, opened.as_saved, self.grid.world),
        )

    def _builder_for(self, weights: str) -> ModelBuilder:
        config = self.builder.config
        # Freezing and LoRA are for the config's ViT.
        train = config.train.model_copy(update={"freeze_backbone": False})
        config = config.model_copy(update={"model": ModelConfig(weights=weights), "train": train})
        return ModelBuilder.for_inference(config, None if self.grid.device.type == "meta" else self.grid.world)

    def _pretrained(self, weights: str, overrides: dict[str, Any]) -> VisionTransformer2D:
        builder = self._builder_for(weights)
        assert builder.weights is not None
        options = replace(self.builder.options(), freeze_backbone=False, bf16_weights=())
        backbone = builder.create(self.grid, **(vars(options) | overrides))
        if self.grid.device.type != "meta":
            log.info(str(load_opened(backbone, builder.weights, strict=True, quiet=True)))
        return backbone


def _refuse_copy(memo: dict[int, Any]) -> NoReturn:
    raise InputError(
        "a deep copy of the backbone within `build` would be random, since the weights are loaded afterwards. Call "
        "`setup.backbone()` a second time: that one gets the same weights."
    )
