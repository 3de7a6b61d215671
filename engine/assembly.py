"""From a config to a model on its grid."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..models import Grid, InputError, VisionTransformer2D, create_model, load_text_head
from ..models.architecture import Role, options
from ..models.parallel import World, process_count, replica_count, squarest
from ..models.preprocessing import Preprocessing
from ..models.registry import outline
from ..models.weights import DEFAULT_TEMPLATES, Description, Weights, arguments_for, load_opened, open_weights
from .config.schema import Config
from .data.builtin import CLASS_COUNTS
from .planner import Hardware, plan, recommend


@dataclass(frozen=True)
class Blueprint:
    """A model's name and arguments, with the weights that it starts from."""

    config: Config
    name: str | None
    arguments: dict[str, Any]
    weights: Weights | None

    @classmethod
    def for_training(cls, config: Config, classes: int | None = None) -> "Blueprint":
        """Without `classes`, the data is not opened: their number comes from the config, if it tells."""
        model, weights = config.model, _open(config)
        arguments = model.overrides
        if count := classes or len(config.data.classes) or CLASS_COUNTS.get(config.data.source):
            arguments = {"num_classes": count} | arguments
        if classes and arguments["num_classes"] < classes:
            raise InputError(
                f"model.num_classes is {arguments['num_classes']}, and the data has {classes}. Leave it out."
            )
        if weights is not None and model.name is None:
            arguments = arguments_for(weights, {"quantization": None} | arguments)
        elif weights is not None:
            arguments = {
                name: weights.facts[name] for name in options(Role.VARIANT) if name in weights.facts
            } | arguments
        return cls(config, model.name, arguments, weights)

    @classmethod
    def for_inference(cls, config: Config) -> "Blueprint":
        """The model that the weights were made for."""
        weights = _open(config)
        if weights is None:
            raise InputError("name the weights: a file, a folder, a run, a Hugging Face id or a timm name")
        heads = {} if "num_heads" in weights.facts or not config.model.name else {"num_heads": _heads(config)}
        return cls(config, None, arguments_for(weights, heads | config.model.overrides), weights)

    def with_classes(self, count: int) -> "Blueprint":
        return replace(self, arguments=self.arguments | {"num_classes": count})

    def create(self, grid: Grid, **chosen: Any) -> VisionTransformer2D:
        train, parallel = self.config.train, self.config.parallel
        arguments: dict[str, Any] = self.arguments | {
            "seed": self.config.seed,
            "precision": train.precision,
            "recompute": train.recompute,
            "compile": train.compile,
            "memory": parallel.memory or "fast",
            "overlap": parallel.overlap,
            "offload": parallel.offload,
            "bf16_weights": self.config.model.bf16_weights,
        }
        if self.name is None:
            return VisionTransformer2D(grid=grid, **arguments | chosen)
        return create_model(self.name, grid=grid, **arguments | chosen)

    def outline(self) -> VisionTransformer2D:
        return self.create(Grid(device="meta"))

    def build(self, world: World, **chosen: Any) -> VisionTransformer2D:
        """The model with its initial weights, on the grid that the config asks for."""
        parallel = self.config.parallel
        if parallel.grid == "auto":
            choice = world.on_first_rank(
                lambda: recommend(plan(self.outline(), self.config, world.size, Hardware.of(parallel, world.device)))
            )
            rows, cols, chosen = choice.rows, choice.cols, {"memory": choice.mode} | chosen
        else:
            rows, cols = parallel.shape or squarest(world.size)
        grid = Grid(rows, cols, device=world.device.type, timeout=parallel.timeout, transport=parallel.transport)
        return self.create(grid, **chosen)

    @property
    def makes_head_from_text(self) -> bool:
        facts = self.weights.facts if self.weights else {}
        return bool(self.config.model.templates or (facts.get("projection_dim") and not facts["num_classes"]))

    def load(self, model: VisionTransformer2D, class_names: list[str]) -> None:
        settings = self.config.model
        if self.weights is None or settings.weights is None:
            if settings.templates or settings.quantization or settings.bf16_weights:
                raise InputError("model.templates, quantization and bf16_weights need model.weights to start from")
            return
        lines = [str(load_opened(model, self.weights, strict=settings.strict, quiet=True))]
        if self.makes_head_from_text:
            load_text_head(model, settings.weights, class_names, settings.templates or DEFAULT_TEMPLATES)
            lines.append(f"  the head is built from the names of {len(class_names)} classes")
        elif self.weights.class_names not in (None, class_names) and self.weights.facts["num_classes"] == len(
            class_names
        ):
            lines.append("  the head is kept, although its classes had other names")
        if model.grid.rank == 0:
            print("\n".join(lines), file=sys.stderr, flush=True)

    def describe(
        self, model: VisionTransformer2D, class_names: list[str], of_data: Preprocessing | None
    ) -> Description:
        """Preprocessing follows the config, then the weights, then the data set."""
        usual = (self.weights and self.weights.preprocessing) or of_data or Preprocessing()
        given = {name: getattr(self.config.data, name) for name in ("mean", "std", "crop_pct", "interpolation")}
        channels = model.architecture.in_chans
        return Description(
            model.architecture,
            replace(usual, **{name: value for name, value in given.items() if value}).for_channels(channels),
            class_names + [str(index) for index in range(len(class_names), model.num_classes)],
        )


def join_world(config: Config) -> World:
    """Also refuses a grid that does not fit the job, before any data is read."""
    parallel = config.parallel
    if parallel.shape is not None:
        replica_count(*parallel.shape, process_count())
    world = World(parallel.device, parallel.timeout)
    torch.backends.cuda.matmul.allow_tf32 = config.train.tf32
    if config.notice and world.rank == 0:
        print(config.notice, file=sys.stderr, flush=True)
    return world


def _open(config: Config) -> Weights | None:
    model = config.model
    if model.weights is None:
        return None
    return open_weights(model.weights, ema=model.ema, num_heads=_heads(config))


def _heads(config: Config) -> int | None:
    model = config.model
    return model.num_heads or (model.name and outline(model.name, **model.arguments).architecture.num_heads) or None
