"""Which GPU is simulated, and which rank of which job uses it."""

from dataclasses import dataclass
from pathlib import Path

GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Settings:
    values: bool = True  # without them only the host's code runs, and no races are looked for
    triton: bool = True  # without it, Inductor's code allocates as usual and its kernels are not compiled
    world: int = 1
    rank: int = 0
    real_hosts: bool = False  # whether all ranks run, and talk over gloo. NCCL's peers are echoes all the same.
    sm: int = 80  # compute capability
    memory_gb: float = 80
    driver: int = 13000  # the newest CUDA that it supports, as 1000 x major + 10 x minor
    log: Path | None = None  # a folder for this rank's NCCL calls
    check_finite: bool = False

    def environment(self):
        """The variables that the C++ side reads, and those that torchrun would set."""
        per_node = min(GPUS_PER_NODE, self.world)
        variables = {
            "FAKE_CUDA_VALUES": int(self.values),
            "FAKE_CUDA_DEVICES": per_node,
            "FAKE_CUDA_SM": self.sm,
            "FAKE_CUDA_BYTES": int(self.memory_gb * 1e9),
            "FAKE_CUDA_DRIVER": self.driver,
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(per_node))),
        }
        if self.world > 1:
            variables |= {"WORLD_SIZE": self.world, "RANK": self.rank}
            variables |= {"LOCAL_WORLD_SIZE": per_node, "LOCAL_RANK": self.rank % per_node}
        return {name: str(value) for name, value in variables.items()}
