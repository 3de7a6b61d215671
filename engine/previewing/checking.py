"""Reading every sample once, on all cores."""

from dataclasses import dataclass, replace

from torch.utils.data import Dataset
from tqdm import tqdm

from ...models import InputError
from ..assembly import Read
from ..data import Workers, cores_of_the_job
from .preview import Preview

_SAMPLES_A_CHUNK = 16


@dataclass(frozen=True)
class _Chunks(Dataset[list[str]]):
    read: Read
    size: int

    def __getitem__(self, chunk: int) -> list[str]:
        problems = []
        for index in range(self.size)[chunk * _SAMPLES_A_CHUNK :][:_SAMPLES_A_CHUNK]:
            try:
                self.read(index)
            except InputError as error:
                problems.append(f"sample {index}: {error}")
        return problems


def unreadable_samples(preview: Preview) -> list[str]:
    """A line for each."""
    splits, kind, problems = preview.data.splits, preview.data.kind, []
    for title, samples in (("training", splits.train), ("validation", splits.val)):
        # Evaluation decodes all of an image, where a training crop may not need to.
        read = (
            preview.reading.masked(samples)
            if kind == "mask"
            else replace(preview.reading, augment=None).whole(samples, kind)
        )
        chunks = range(-(-len(samples) // _SAMPLES_A_CHUNK))
        found = Workers(_Chunks(read, len(samples)), min(cores_of_the_job(), len(chunks))).fetch(chunks)
        for some in tqdm(found, title, len(chunks), leave=False, unit="", unit_scale=_SAMPLES_A_CHUNK, disable=None):
            problems += some
    return problems
