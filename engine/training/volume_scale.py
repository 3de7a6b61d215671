"""The one spacing, orientation and scale of values at which a run sees all of its volumes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...models import InputError
from ...models.parallel import World, generator_for
from ..data import USUAL_ORIENTATION, DamagedSample, MaskedImages, Samples, Volume, unwrapped, whole
from ..model_builder import ModelBuilder

_SURVEYED = 32  # volumes
_VALUES_PER_VOLUME = 2**15
_AIR = -900  # a CT scan has Hounsfield units below this, and no other kind of scan has such values
_PERCENTILES = (0.5, 99.5)  # as in nnU-Net
_PROPOSED_TUBELET = 4
_MOST_PROPOSED = (32, 224)  # frames, and pixels along a side


def volumes_in(samples: Samples) -> MaskedImages | None:
    """Returns the pairs that the samples are taken from, if they are volumes."""
    pairs, _ = unwrapped(samples)
    return pairs if isinstance(pairs, MaskedImages) and pairs.are_volumes else None


def with_volume_scale(builder: ModelBuilder, samples: Samples, world: World) -> tuple[ModelBuilder, list[str]]:
    """Returns the builder with the preprocessing of these volumes, and notes. All ranks call this."""
    data = builder.config.data
    pairs, indices = unwrapped(samples)
    assert isinstance(pairs, MaskedImages)
    spacings = pairs.spacings[indices]
    spacing = data.spacing or [float(f"{side:.6g}") for side in np.median(spacings, axis=0)]
    size = np.median(pairs.sizes[indices] * spacings / spacing, axis=0).round().astype(int).tolist()
    _require_volume_model(builder, size)
    orientation = data.orientation or USUAL_ORIENTATION
    measured: dict[str, Any] = {"spacing": spacing, "orientation": orientation, "assumed_range": None}
    reason = "set by data.spacing" if data.spacing else "the training volumes' median (see data.spacing)"
    notes = [f"the spacing is {reason}, at which a typical volume has {'x'.join(map(str, size))} voxels"]

    channels = builder.outline().architecture.in_chans
    commonest = int(pairs.labels[indices].sum(0).argmax()) if pairs.coding.values else None

    def survey(index: int) -> tuple[float, np.ndarray] | None:
        try:
            return _survey(pairs, index, orientation, channels, commonest)
        except DamagedSample as damage:
            if data.skip_damaged:
                return None
            raise damage.refusal() from None

    chosen = generator_for("survey").permutation(indices)[:_SURVEYED].tolist()
    found = [one for one in world.share_out(survey, chosen) if one is not None]
    values = np.concatenate([np.empty((0, channels)), *(values for _, values in found)])
    is_one_channel = (values == values[:, :1]).all()  # beside CT, another channel has its own units
    is_ct = bool(found) and is_one_channel and np.median([lowest for lowest, _ in found]) < _AIR
    if data.value_range is None and not (is_ct and len(values) and np.ptp(values)):
        notes.append("the values have no common unit, as in MRI. If they have one, name its range in data.value_range")
        return replace(builder, measured=measured | {"value_range": None, "standardises": True}), notes

    low, high = data.value_range or np.percentile(values, _PERCENTILES).tolist()
    measured |= {"value_range": (low, high), "standardises": False}
    scaled = (values.clip(low, high) - low) / (high - low)
    if len(scaled) and scaled.std(0).all():
        measured |= {"mean": tuple(scaled.mean(0).tolist()), "std": tuple(scaled.std(0).tolist())}
    if data.value_range is None:
        notes.append(
            "the values are Hounsfield units, and the range holds 99% of the labelled ones (see data.value_range)"
        )
    return replace(builder, measured=measured), notes


def _survey(
    pairs: MaskedImages, index: int, orientation: str, channels: int, commonest: int | None
) -> tuple[float, np.ndarray]:
    """Returns a volume's lowest value, and some of its voxels outside the commonest class, as [voxels, channels]."""
    sample = pairs[index]
    volume = Volume(sample["image"], orientation, pairs.max_pixels)
    if volume.channels not in (1, channels):
        raise InputError(f"{volume.path} has {volume.channels} channels: set model.in_chans={volume.channels}")
    values = volume.sampled
    if commonest is not None:
        classes = replace(sample["mask"].opened(orientation=orientation), extent=whole(volume.size)).read()
        values = volume.read(whole(volume.size))[(classes >= 0) & (classes != commonest)]
    values = values[:: max(1, len(values) // _VALUES_PER_VOLUME)]
    values = values[np.isfinite(values).all(1)].astype(np.float64)
    return float(np.nanmin(volume.sampled)), np.broadcast_to(values, (len(values), channels)).copy()


def _require_volume_model(builder: ModelBuilder, size: list[int]) -> None:
    """Refuses a model of images, with the keys for a window that suits volumes of this size."""
    architecture = builder.outline().architecture
    if builder.config.data.fit == "resize":
        raise InputError("data.fit resize would distort volumes. To see more of one at once, raise data.spacing.")
    if architecture.num_frames:
        return
    patch = architecture.patch_size
    most_frames, most_pixels = _MOST_PROPOSED
    frames = _PROPOSED_TUBELET * math.ceil(min(size[0], most_frames) / _PROPOSED_TUBELET)
    plane = [patch * math.ceil(min(side, most_pixels) / patch) for side in size[1:]]
    raise InputError(
        f"the data holds volumes of about {'x'.join(map(str, size))} voxels, and the model takes images. Give it a "
        f"window with a depth, by putting this under `model` in the config:\n  num_frames: {frames}\n"
        f"  tubelet_size: {_PROPOSED_TUBELET}\n  img_size: {plane}"
    )
