"""Images and volumes of any size, from which windows are cut without decoding more than their formats demand."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision import tv_tensors

from ...models.errors import InputError
from ...models.parallel import host_generators_restored, reseed_host
from .decode.decoder import Picture, is_finished
from .decode.extents import Extent, box, whole
from .decode.files import File, as_file
from .decode.image_boxes import ImageBoxes
from .decode.masks import StoredMask
from .decode.volumes import USUAL_ORIENTATION
from .dense import Aligned, dense_targets, with_dense_targets, without_data
from .fields import Fields
from .resampling import Resize
from .splits import Sample, Samples
from .transforms import ImageTransform

Shape = tuple[int, ...]


class Sizes(NamedTuple):
    """The sides of an image or a volume in the file's own pixels, and in those that the model sees."""

    own: Shape
    scaled: Shape


class Scene:
    """One sample of the data. Its image and its mask are each opened when they are first needed."""

    def __init__(self, sample: Sample, index: int, scenes: "Scenes") -> None:
        self._sample = sample
        self._index = index
        self._scenes = scenes
        self._transform = scenes.transform
        self._image = ImageBoxes(sample["image"], self._transform.decoder)
        self._volume = self._transform.open_volume(sample["image"]) if self._transform.takes_volumes else None

    @cached_property
    def sizes(self) -> Sizes:
        if self._volume is not None:
            return Sizes(self._volume.size, self._volume.scaled_size)
        size = self._transform.decoder.size(self._sample["image"])
        return Sizes(size, size)

    def window(self, corner: Shape) -> Sample:
        """Returns the checked sample of the model's size at `corner`, which may reach past the edges."""
        shape = self._transform.window_shape
        own, scaled = self.sizes
        inside = tuple(
            slice(max(0, start), min(side, start + length))
            for start, length, side in zip(corner, shape, scaled, strict=True)
        )
        resizes = [Resize(*side) for side in zip(own, scaled, inside, strict=True)]
        sample = self.labels(tuple(resize.sources for resize in resizes))
        targets = [_nearest(target, resizes) for target in dense_targets(sample)]
        aligned = Aligned(self.read(inside), targets, is_finished(self._sample["image"]))
        aligned = aligned.padded(tuple(max(0, -start) for start in corner), shape)
        return with_dense_targets(sample, [tv_tensors.Mask(target) for target in aligned.targets]) | {"image": aligned}

    def read(self, extent: Extent) -> Picture:
        """Returns a box of the pixels that the model sees."""
        if self._volume is not None:
            return self._volume.read(extent)
        self._transform.check_channels(self._sample["image"])
        return self._image.read(extent)

    def labels(self, extent: Extent) -> Sample:
        """Returns the checked sample whose dense targets hold only this box of the file's own pixels."""
        if self._mask_files:
            sample = self._checked({key: replace(mask, extent=extent) for key, mask in self._mask_files.items()})
        else:
            boxes = [tv_tensors.Mask(target[box(extent)]) for target in dense_targets(self._whole_sample)]
            sample = with_dense_targets(self._whole_sample, boxes)
        return sample if self._volume else _without_gaps(sample, self._image, extent)

    def _checked(self, changed: Sample) -> Sample:
        return self._scenes.fields.checked(self._sample | changed, self._scenes.names, self._index)

    @cached_property
    def _mask_files(self) -> dict[str, StoredMask]:
        orientation = self._transform.preprocessing.orientation or USUAL_ORIENTATION
        files = {}
        for key in (member.key for member in self._scenes.fields):
            if isinstance(self._sample.get(key), StoredMask):
                files[key] = self._sample[key].opened(self.sizes.own, orientation)
                if files[key].reader.size != self.sizes.own:
                    raise InputError(f"{files[key].path} has another size than its image")
        return files

    @cached_property
    def _whole_sample(self) -> Sample:
        sample = self._checked({})
        self._transform.check_targets(sample, self.sizes.own)
        return sample


@dataclass
class Scenes:
    """The samples of a dense task, with the fields that their windows are to have."""

    samples: Samples
    fields: Fields
    names: list[str]
    transform: ImageTransform
    _last: tuple[int, Scene] | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Scene:
        """Returns a scene that is the same at every call, whatever a Dataset draws. The last one stays open."""
        if self._last is None or self._last[0] != index:
            self._last = None
            with host_generators_restored():
                reseed_host("picture", index)
                self._last = (index, self.drawn(index))
        return self._last[1]

    def drawn(self, index: int) -> Scene:
        """Returns a scene for which a Dataset has drawn from the global generators."""
        return Scene(self.samples[index], index, self)

    def whole(self, index: int) -> Sample:
        """Returns the checked sample, without cutting it."""
        sample = self.fields.checked(self.samples[index], self.names, index)
        if not self.fields.main.is_dense or not isinstance(as_file(sample["image"]), File):
            return sample
        size = self.transform.decoder.size(sample["image"])
        self.transform.check_targets(sample, size)
        return _without_gaps(sample, ImageBoxes(sample["image"], self.transform.decoder), whole(size))


def _without_gaps(sample: Sample, image: ImageBoxes, extent: Extent) -> Sample:
    """Returns the sample without labels where its image has no data. A model cannot tell what lies there."""
    targets = dense_targets(sample)
    missing = image.missing(extent) if targets else None
    if missing is None:
        return sample
    is_missing = torch.from_numpy(missing)
    kept = [torch.where(is_missing, without_data(target, missing.shape), target) for target in targets]
    return with_dense_targets(sample, [tv_tensors.Mask(target) for target in kept])


def _nearest(target: Tensor, resizes: list[Resize]) -> Tensor:
    for dim, resize in enumerate(resizes, start=-len(resizes)):
        target = resize.nearest(target, dim, resize.sources.start)
    return target
