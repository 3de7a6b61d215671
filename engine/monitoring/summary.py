"""What a run says before its first step."""

from ...models import VisionTransformer2D
from ...models.building import compiles
from ...models.parallel import local
from ..config.schema import Config
from ..data.batches import Batches
from ..planner import estimate_for, size_text


def start_up_summary(model: VisionTransformer2D, config: Config, train: Batches, val: Batches, last_step: int) -> str:
    spec, grid, parameters = model.architecture, model.grid, list(model.parameters())
    whole = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    own = sum(local(parameter).numel() for parameter in parameters)
    compiled = "compiled" if compiles(config.train.compile, grid.device.type) else "not compiled"
    overlap = "no traffic across columns" if grid.cols == 1 else f"overlap {config.parallel.overlap}"
    lines = {
        "model": f"{config.model.name or config.model.weights}: width {spec.embed_dim}, {spec.depth} blocks, "
        f"{spec.num_heads} heads, input {'x'.join(map(str, spec.sample_shape))}, {spec.num_classes} classes",
        "grid": f"{grid} on {grid.device.type}, {config.train.precision}, {model.options['memory']} memory mode",
        "transport": f"{grid.transport.name}, {overlap}, blocks {compiled}",
        "parameters": f"{whole:,}{f' ({trainable:,} trainable)' * (trainable < whole)}; {own:,} on rank 0",
        "memory": f"about {size_text(estimate_for(model, config).memory)} of tensors a rank",
        "data": f"{config.data.source}: {len(train.samples):,} training and {len(val.samples):,} validation samples",
        "steps": f"{last_step:,} of batch {config.train.batch_size}, {train.order.steps_per_epoch:,} an epoch",
        "output": config.output,
    }
    return "\n".join(f"{label:<12}{text}" for label, text in lines.items())
