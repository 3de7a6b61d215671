"""How the ranks of a failed run agree on one last checkpoint."""

import time

import torch.distributed as dist

from ...models.parallel import World
from ...models.parallel.torch_internals import default_store

_VOTE_SECONDS = 10


class SaveVote:
    """A vote on saving after a failure. It uses the store, since the ranks' collectives may be out of step."""

    def __init__(self, world: World, attempt: str) -> None:
        self._world = world
        self._attempt = attempt

    def all_can_save(self, step: int | None) -> bool:
        """Returns True if every rank reports the same step within 10 s. Pass None if this rank must not save."""
        if not self._world.has_peers:
            return step is not None
        store = dist.PrefixStore(f"rescue/{self._attempt}", default_store())
        keys = [str(rank) for rank in range(self._world.size)]
        store.set(keys[self._world.rank], str(step))
        deadline = time.monotonic() + _VOTE_SECONDS
        while step is not None and time.monotonic() < deadline:
            if store.check(keys):
                return set(store.multi_get(keys)) == {str(step).encode()}
            time.sleep(0.05)  # the store's own `wait` prints warnings when it gives up
        return False
