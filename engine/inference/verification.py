"""Running a config's model on its grid and in timm, side by side."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models import VisionTransformer2D, full_state_dict
from ...models.architecture import Architecture, Role, options
from ...models.building import compiles
from ...models.parallel import PRECISIONS, local, slots, torch_seeded
from ...models.weights import load_opened, timm_model, timm_names
from ..config import Config
from ..model_builder import ModelBuilder, join_world
from ..monitoring import log
from ..placement import place
from ..tasks import Classification

TOLERANCE = 1e-9
# Another order of sums rounds differently, and no worse: a mistake is far beyond this many times timm's own error.
_ROUNDING_ALLOWANCE = 5
_LOSS_SCALE = 64.0  # keeps fp16's gradients from underflowing
_LOGITS = "logits"
Results = dict[str, Tensor]  # the logits and each parameter's gradient, on rank 0


@dataclass(frozen=True)
class Comparison:
    title: str
    logits: float
    gradients: float
    worst_parameter: str
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.logits <= self.tolerance and self.gradients <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    grid: str
    samples: int
    exact: Comparison  # absolute errors in float64
    configured: Comparison  # relative errors in the config's precision, compiled if it says so

    @property
    def passed(self) -> bool:
        return self.exact.passed and self.configured.passed


def verify(config: Config) -> Verdict:
    """Without dropout, on random images. Rank 0 holds timm's whole model, on the CPU."""
    world, builder = join_world(config), ModelBuilder.for_training(config).of_a_vit()
    with torch.device("meta"):
        timm_model(builder.outline().architecture)  # refuses what timm cannot build, before any work
    plain: dict[str, Any] = dict.fromkeys(options(Role.TRAINING), 0) | {"quantization": None, "bf16_weights": ()}
    plain |= {"lora": None, "freeze_backbone": False}
    builder, grid = place(builder, world, Classification(), [])
    model = builder.create(grid, dtype=torch.float64, precision="fp32", compile=False, **plain)
    if builder.weights is not None:
        log.info(load_opened(model, builder.weights, strict=config.model.strict, quiet=True))
    spec = model.architecture
    configured = builder.create(grid, norm_eps=spec.norm_eps, **plain)
    with torch.no_grad(), torch_seeded(torch.device("cpu"), "verify", grid.rank % (grid.rows * grid.cols)):
        for shard, twin in zip(map(local, model.parameters()), map(local, configured.parameters()), strict=True):
            twin.copy_(shard + 0.02 * torch.randn(shard.shape).to(shard))  # zeros and ones would hide mistakes
            shard.copy_(twin)
    samples = grid.batch_axis.size + 1  # so that the rows' shares differ
    with torch_seeded(torch.device("cpu"), "verify"):
        images = torch.randn(samples, *spec.sample_shape)
        labels = torch.randint(spec.num_classes or spec.head_inputs, (samples,))

    state = full_state_dict(model)
    in_float64, as_configured = (_on_grid(one, images, labels) for one in (model, configured))

    def conclude() -> Verdict:
        wanted = _in_timm(spec, state, images.double(), labels, None)
        exact = _compare("float64", {name: (in_float64[name] - wanted[name]).abs().max() for name in wanted}, TOLERANCE)
        # TF32 has the digits of fp16, which a CPU can compute in.
        rounds_as = torch.float16 if grid.device.type == "cuda" and config.train.tf32 else None
        rounded = _in_timm(spec, state, images, labels, PRECISIONS[config.train.precision] or rounds_as)
        tolerance = _ROUNDING_ALLOWANCE * float(max(_relative_errors(rounded, wanted).values()))
        title = config.train.precision + (", compiled" if compiles(config.train.compile, grid.device.type) else "")
        return Verdict(str(grid), samples, exact, _compare(title, _relative_errors(as_configured, wanted), tolerance))

    return world.on_first_rank(conclude)


def _on_grid(model: VisionTransformer2D, images: Tensor, labels: Tensor) -> Results:
    grid = model.grid
    logits = model(grid.split(images))
    loss = F.cross_entropy(logits.double(), grid.split(labels), reduction="sum")
    (loss * _LOSS_SCALE * grid.batch_axis.size / len(images)).backward()
    shares = grid.world.collect(logits.detach().cpu())
    copies = grid.ranks_per_batch_shard
    results = {_LOGITS: torch.stack([torch.cat(shares[copy::copies]) for copy in range(copies)])}
    for slot in slots(model):
        gradient = slot.read(slot.parameter.grad)
        if grid.rank == 0:
            results[slot.name] = gradient / _LOSS_SCALE
    return timm_names(model.architecture, results)


def _in_timm(
    spec: Architecture, state: dict[str, Tensor], images: Tensor, labels: Tensor, half: torch.dtype | None
) -> Results:
    model: Any = timm_model(spec).to(images.dtype)
    model.load_state_dict({name: tensor.to(images.dtype) for name, tensor in state.items()}, assign=True)
    with torch.autocast("cpu", half, enabled=half is not None):
        logits = model(images)
    (F.cross_entropy(logits.double(), labels) * _LOSS_SCALE).backward()
    gradients = {name: parameter.grad / _LOSS_SCALE for name, parameter in model.named_parameters()}
    return {_LOGITS: logits.detach()[None], **gradients}


def _relative_errors(found: Results, wanted: Results) -> dict[str, Tensor]:
    def size(tensor: Tensor) -> Tensor:
        return tensor.square().mean().sqrt()

    tiny = torch.finfo(torch.float64).tiny
    return {name: size(found[name].double() - wanted[name]) / size(wanted[name]).clamp(min=tiny) for name in wanted}


def _compare(title: str, errors: dict[str, Tensor], tolerance: float) -> Comparison:
    numbers = {name: error.nan_to_num(torch.inf).item() for name, error in errors.items()}
    logits = numbers.pop(_LOGITS)
    worst = max(numbers, key=numbers.__getitem__)
    return Comparison(title, logits, numbers[worst], worst, tolerance)
