"""Running a config's model on its grid and in timm, side by side."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer

from ..models import full_state_dict
from ..models.parallel import local, slots, torch_seeded
from .assembly import Blueprint, join_world
from .config.schema import Config

TOLERANCE = 1e-9


@dataclass(frozen=True)
class Errors:
    grid: str
    samples: int
    logits: float
    gradients: float
    worst_parameter: str

    @property
    def passed(self) -> bool:
        return self.logits <= TOLERANCE and self.gradients <= TOLERANCE


def verify(config: Config) -> Errors:
    """In float64 and without dropout, on random images. Rank 0 holds timm's whole model, on the CPU."""
    world, blueprint = join_world(config), Blueprint.for_training(config)
    timm_arguments = blueprint.outline().architecture.timm_arguments()
    exact = {"precision": "fp32", "quantization": None, "bf16_weights": (), "compile": False}
    model = blueprint.build(world, dtype=torch.float64, **exact).eval()
    grid, spec = model.grid, model.architecture
    if blueprint.weights is not None:
        blueprint.load(model, [])
    with torch.no_grad(), torch_seeded(torch.device("cpu"), "verify", grid.rank % (grid.rows * grid.cols)):
        for shard in map(local, model.parameters()):  # zeros and ones would hide mistakes
            shard += 0.02 * torch.randn(shard.shape, dtype=shard.dtype).to(shard.device)
    samples = grid.batch_axis.size + 1  # so that the rows' shares differ
    with torch_seeded(torch.device("cpu"), "verify"):
        images = torch.randn(samples, *spec.sample_shape, dtype=torch.float64)
        labels = torch.randint(spec.num_classes or spec.embed_dim, (samples,))

    logits = model(grid.split(images))
    (F.cross_entropy(logits, grid.split(labels), reduction="sum") * grid.batch_axis.size / samples).backward()
    shares = world.collect(logits.detach().cpu())
    state = full_state_dict(model)
    logit_error, expected = 0.0, {}
    if world.rank == 0:
        with torch.device("meta"):
            reference = VisionTransformer(**timm_arguments, norm_layer=partial(torch.nn.LayerNorm, eps=spec.norm_eps))
        reference.load_state_dict(state, assign=True)
        wanted = reference(images)
        F.cross_entropy(wanted, labels).backward()
        ours = torch.stack([torch.cat(shares[column :: grid.cols]) for column in range(grid.cols)])
        logit_error = (ours - wanted).abs().max().item()
        expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    errors = {}
    for slot in slots(model):
        gradient = slot.read(slot.parameter.grad)
        if expected:
            errors[slot.name] = (gradient - expected[slot.name]).abs().max().nan_to_num(torch.inf).item()

    def conclude() -> Errors:
        worst = max(errors, key=errors.__getitem__)
        return Errors(str(grid), samples, logit_error, errors[worst], worst)

    return world.on_first_rank(conclude)
