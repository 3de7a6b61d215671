"""Reading every sample once, on all cores."""

from dataclasses import dataclass, replace
from itertools import chain

from torch.utils.data import Dataset

from ...models import InputError
from ..data import Read, Workers, cores_of_the_job
from ..monitoring import with_progress
from .preview import Preview

_SAMPLES_A_CHUNK = 16


@dataclass(frozen=True)
class _Chunks(Dataset[list[str | None]]):
    """An item has the problem of each of a few samples, or None for one that can be read."""

    read: Read
    size: int

    def __getitem__(self, chunk: int) -> list[str | None]:
        problems: list[str | None] = []
        for index in range(self.size)[chunk * _SAMPLES_A_CHUNK :][:_SAMPLES_A_CHUNK]:
            try:
                self.read(index)
            except InputError as error:
                problems.append(f"sample {index}: {error}")
            else:
                problems.append(None)
        return problems


def unreadable_samples(preview: Preview) -> list[str]:
    """Returns a line for each sample that cannot be read."""
    splits = preview.data.splits
    kind = preview.data.kind
    problems: list[str] = []
    for title, samples in (("training", splits.train), ("validation", splits.val)):
        # Evaluation decodes all of an image, where a training crop may not need to.
        read = (
            preview.reading.masked(samples)
            if kind == "mask"
            else replace(preview.reading, augment=None).whole(samples, kind)
        )
        chunks = range(-(-len(samples) // _SAMPLES_A_CHUNK))
        found = Workers(_Chunks(read, len(samples)), min(cores_of_the_job(), len(chunks))).fetch(chunks)
        results = with_progress(chain.from_iterable(found), len(samples), f"checking {title}")
        problems += filter(None, results)
    return problems
