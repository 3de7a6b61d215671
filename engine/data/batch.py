"""A batch, as a Task gets it."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from .device_transform import Targets


@dataclass(frozen=True)
class Batch:
    """This grid row's samples of a step, or of one micro-batch of it, on the device. There may be none."""

    inputs: Tensor  # [samples, channels, height, width]
    targets: Targets  # each [samples, ...]
    valid: Tensor  # [samples]; False for a damaged file, which has blank inputs and targets
    training: bool
    step: int
    first_sample: int  # its position in the global batch
    global_size: int
    damaged: list[str] = field(default_factory=list)  # the damaged files that this rank found
    waited: float = 0  # seconds for which the loader held up this step
    shares: tuple[int, ...] | None = None  # how many samples each data-parallel row has
    samples_before: int = 0  # outside training, how many samples the earlier batches had

    @property
    def first_index(self) -> int:
        """Outside training, the index of its first sample in the data."""
        return self.samples_before + self.first_sample

    def micro_batches(self, count: int) -> list["Batch"]:
        """Returns `count` consecutive parts, whose lengths differ by at most one."""
        if count == 1:
            return [self]
        parts = []
        start = 0
        for number in range(count):
            rows = slice(start, start + _part_length(len(self.inputs), count, number))
            part = replace(
                self,
                inputs=self.inputs[rows],
                targets={name: target[rows] for name, target in self.targets.items()},
                valid=self.valid[rows],
                first_sample=self.first_sample + start,
                shares=self.shares and tuple(_part_length(share, count, number) for share in self.shares),
            )
            parts.append(part)
            start = rows.stop
        return parts


def _part_length(total: int, count: int, number: int) -> int:
    return total // count + (number < total % count)
