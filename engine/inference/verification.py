"""`vit2d verify`: compares the logits and gradients of a config's model on its grid with timm's."""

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
from ..placement import choose_grid
from ..tasks import Classification

TOLERANCE = 1e-9
# A multiple of timm's own rounding error. Another order of sums stays within it, and a mistake is far beyond it.
_ROUNDING_ALLOWANCE = 5
_LOSS_SCALE = 64.0  # keeps fp16's gradients from underflowing
_LOGITS = "logits"
Results = dict[str, Tensor]  # the logits and each parameter's gradient, on rank 0


@dataclass(frozen=True)
class Comparison:
    """The errors of the logits and of the worst parameter's gradient, in one precision."""

    title: str
    logits: float
    gradients: float
    worst_parameter: str
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.logits <= self.tolerance and self.gradients <= self.tolerance


@dataclass(frozen=True)
class Verification:
    """The result of `verify`."""

    grid: str
    samples: int
    exact: Comparison  # absolute errors in float64
    configured: Comparison  # relative errors in the config's precision, compiled if it says so

    @property
    def passed(self) -> bool:
        return self.exact.passed and self.configured.passed


def verify(config: Config) -> Verification:
    """Runs both models on random images, without dropout. Rank 0 holds timm's whole model, on the CPU."""
    world = join_world(config)
    builder = ModelBuilder.for_training(config).of_a_vit()
    with torch.device("meta"):
        timm_model(builder.outline().architecture)  # refuses what timm cannot build, before any work
    # These turn off what is random, and what leaves a parameter without a gradient.
    plain: dict[str, Any] = dict.fromkeys(options(Role.TRAINING), 0)
    plain |= {"quantization": None, "bf16_weights": (), "lora": None, "freeze_backbone": False}
    builder, grid = choose_grid(builder, world, Classification(), [])
    model = builder.create(grid, dtype=torch.float64, precision="fp32", compile=False, **plain)
    if builder.weights is not None:
        log.info(load_opened(model, builder.weights, strict=config.model.strict, quiet=True))
    spec = model.architecture
    configured = builder.create(grid, norm_eps=spec.norm_eps, **plain)
    _perturb_alike(model, configured)
    samples = grid.batch_axis.size + 1  # so that the batch's shards are uneven
    with torch_seeded(torch.device("cpu"), "verify"):
        images = torch.randn(samples, *spec.sample_shape)
        labels = torch.randint(spec.num_classes or spec.head_inputs, (samples,))

    state = full_state_dict(model)
    in_float64 = _run_on_grid(model, images, labels)
    as_configured = _run_on_grid(configured, images, labels)

    def compare_with_timm() -> Verification:
        expected = _run_timm(spec, state, images.double(), labels, None)
        absolute_errors = {name: (in_float64[name] - expected[name]).abs().max() for name in expected}
        exact = _compare("float64", absolute_errors, TOLERANCE)

        autocast_dtype = PRECISIONS[config.train.precision]
        if autocast_dtype is None and grid.device.type == "cuda" and config.train.tf32:
            autocast_dtype = torch.float16  # it has the mantissa of TF32, and a CPU can compute in it
        rounded = _run_timm(spec, state, images, labels, autocast_dtype)
        tolerance = _ROUNDING_ALLOWANCE * float(max(_relative_errors(rounded, expected).values()))
        title = config.train.precision + (", compiled" if compiles(config.train.compile, grid.device.type) else "")
        relative = _compare(title, _relative_errors(as_configured, expected), tolerance)
        return Verification(str(grid), samples, exact, relative)

    return world.on_first_rank(compare_with_timm)


@torch.no_grad()
def _perturb_alike(model: VisionTransformer2D, configured: VisionTransformer2D) -> None:
    """Gives both models the weights of `model` plus noise, since initial zeros and ones would hide mistakes."""
    grid = model.grid
    rank_in_replica = grid.rank % (grid.rows * grid.cols)
    with torch_seeded(torch.device("cpu"), "verify", rank_in_replica):
        for parameter, counterpart in zip(model.parameters(), configured.parameters(), strict=True):
            shard = local(parameter)
            rounded_shard = local(counterpart)
            rounded_shard.copy_(shard + 0.02 * torch.randn(shard.shape).to(shard))
            shard.copy_(rounded_shard)


def _run_on_grid(model: VisionTransformer2D, images: Tensor, labels: Tensor) -> Results:
    """Runs a forward and a backward pass. The logits are [ranks per batch shard, samples, classes]."""
    grid = model.grid
    logits = model(grid.split(images))
    loss = F.cross_entropy(logits.double(), grid.split(labels), reduction="sum")
    (loss * _LOSS_SCALE * grid.batch_axis.size / len(images)).backward()
    by_rank = grid.world.collect(logits.detach().cpu())
    copies = grid.ranks_per_batch_shard
    results = {_LOGITS: torch.stack([torch.cat(by_rank[copy::copies]) for copy in range(copies)])}
    for slot in slots(model):
        gradient = slot.read(slot.parameter.grad)
        if grid.rank == 0:
            results[slot.name] = gradient / _LOSS_SCALE
    return timm_names(model.architecture, results)


def _run_timm(
    spec: Architecture, state: dict[str, Tensor], images: Tensor, labels: Tensor, autocast_dtype: torch.dtype | None
) -> Results:
    model: Any = timm_model(spec).to(images.dtype)
    model.load_state_dict({name: tensor.to(images.dtype) for name, tensor in state.items()}, assign=True)
    with torch.autocast("cpu", autocast_dtype, enabled=autocast_dtype is not None):
        logits = model(images)
    (F.cross_entropy(logits.double(), labels) * _LOSS_SCALE).backward()
    gradients = {name: parameter.grad / _LOSS_SCALE for name, parameter in model.named_parameters()}
    return {_LOGITS: logits.detach()[None], **gradients}


def _relative_errors(found: Results, expected: Results) -> dict[str, Tensor]:
    """Returns each tensor's RMS error over its RMS value."""

    def rms(tensor: Tensor) -> Tensor:
        return tensor.square().mean().sqrt()

    tiny = torch.finfo(torch.float64).tiny
    return {name: rms(found[name].double() - expected[name]) / rms(expected[name]).clamp(min=tiny) for name in expected}


def _compare(title: str, errors: dict[str, Tensor], tolerance: float) -> Comparison:
    numbers = {name: error.nan_to_num(torch.inf).item() for name, error in errors.items()}
    logits = numbers.pop(_LOGITS)
    worst = max(numbers, key=numbers.__getitem__)
    return Comparison(title, logits, numbers[worst], worst, tolerance)
