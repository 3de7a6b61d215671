"""Whether a run that has failed can still save. Its collectives may be out of step, so ranks agree in the store."""

import time

import torch.distributed as dist

from ...models.parallel import World
from ...models.parallel.torch_internals import default_store

_PATIENCE_SECONDS = 10


class RollCall:
    def __init__(self, world: World, attempt: str) -> None:
        self._world, self._attempt = world, attempt

    def all_are_sound(self, step: int | None) -> bool:
        """Whether every rank comes in time, with weights that are sound after the same `step`. None if they are not."""
        if not self._world.has_peers:
            return step is not None
        store = dist.PrefixStore(f"rescue/{self._attempt}", default_store())
        keys = [str(rank) for rank in range(self._world.size)]
        store.set(keys[self._world.rank], str(step))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while step is not None and time.monotonic() < deadline:
            if store.check(keys):
                return set(store.multi_get(keys)) == {str(step).encode()}
            time.sleep(0.05)  # the store's own `wait` prints warnings when it gives up
        return False
