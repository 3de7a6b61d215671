"""The one scale on which a run reads all of its deep pixels."""

from dataclasses import replace
from typing import Any

from ...models import InputError
from ...models.parallel import World
from ..data import Splits, Unsettled, clipped_share, source_for, survey_pixels
from ..model_builder import ModelBuilder

_MIN_OVERLAP = 0.5  # of two ranges, as a share of their union
_MOST_CLIPPED = 0.01  # of the values, by a range that the user did not set
# What the weights' own data settled says nothing of this run's.
_UNMEASURED = {"value_range": None, "assumed_range": None, "spacing": None, "orientation": None, "standardises": False}


def with_measured_scale(builder: ModelBuilder, splits: Splits, world: World) -> tuple[ModelBuilder, list[str]]:
    """Returns the builder with the range, mean and deviation of deep pixels, and notes. All ranks call this."""
    data = builder.config.data
    spec = builder.outline().architecture
    for key, values in (("mean", data.mean), ("std", data.std)):
        if len(values) not in (0, 1, 3, spec.in_chans):
            raise InputError(f"data.{key} has {len(values)} values, and the model takes {spec.in_chans} channels")
    found = survey_pixels(splits.train, spec, data, world) if source_for(data.source).may_have_deep_pixels else None
    if found is None:
        if not data.value_range and any(mean > 1 for mean in data.mean):
            raise InputError(
                "data.mean and data.std are on the scale of 0 to 1. For 8-bit pixels, set "
                f"data.mean={[round(mean / 255, 4) for mean in data.mean]} and "
                f"data.std={[round(std / 255, 4) for std in data.std]}."
            )
        notes = []
        if data.value_range:
            notes.append("data.value_range is for deep pixels, and those that were read have 8 bits")
        return replace(builder, measured=_UNMEASURED), notes

    pretrained = builder.weights.preprocessing if builder.weights else None
    if data.value_range is not None:
        span = (data.value_range[0], data.value_range[1])
        reason = "set by data.value_range"
    else:
        span = found.value_range()
        reason = f"measured on {found.files} training samples (see data.value_range)"
        if pretrained and pretrained.value_range and _overlap(span, pretrained.value_range) >= _MIN_OVERLAP:
            span = pretrained.value_range
            reason = "that of the weights"
    measured: dict[str, Any] = _UNMEASURED | {"value_range": span}
    is_rescaled = pretrained is not None and pretrained.value_range not in (None, span)
    if pretrained is None or is_rescaled or len(pretrained.mean) != spec.in_chans:
        measured["mean"], measured["std"] = found.mean_and_std(span)
    notes = [f"the files hold {' and '.join(found.types)}, and the range is {reason}"]
    clipped, files = clipped_share(splits.train, spec, data, world, span)
    if clipped:
        notes.append(f"{clipped:.2%} of the values in {files} further samples lie beyond the range, and are clipped")
    if clipped > _MOST_CLIPPED and data.value_range is None:
        problem = f"the range {span[0]:g} to {span[1]:g} is {reason}, and {notes[-1]}. Widen it, or confirm it."
        raise Unsettled(problem, [{"value_range": list(span)}])
    if builder.config.augment.auto_augment:
        notes.append("augment.auto_augment rounds this range to 256 levels")
    return replace(builder, measured=measured), notes


def _overlap(one: tuple[float, float], other: tuple[float, float]) -> float:
    """Returns the intersection over the union of two ranges."""
    intersection = min(one[1], other[1]) - max(one[0], other[0])
    return intersection / (max(one[1], other[1]) - min(one[0], other[0]))
