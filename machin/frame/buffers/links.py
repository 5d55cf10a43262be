"""What follows each row of a buffer: its environment's next row, and its next images."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


class Links:
    """For each row, the next one from the same environment, or itself while there is none.

    A link points to a newer row, which the ring overwrites later, so it never goes stale.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.next = torch.empty(capacity, dtype=torch.int64, device=device)
        self._latest: dict[int, int] = {}  # by environment, counting overwritten rows too

    def add(self, envs: Iterable[int], first: int, dropped: int) -> list[tuple[int, int | None]]:
        """Link new rows, counted from `first`. Returns each with the row before it, if any."""
        capacity, pairs = len(self.next), []
        links = self.next.numpy() if self.next.is_cpu else self.next  # a tenth of the cost
        for serial, env in enumerate(envs, first):
            row, before = serial % capacity, self._latest.get(env, -1)
            links[row], self._latest[env] = row, serial
            if before >= dropped:
                links[before % capacity] = row
            pairs.append((row, before % capacity if before >= dropped else None))
        return pairs

    def rebuild(self, envs: Tensor, dropped: int) -> None:
        """Start again from the environment of every row, oldest first."""
        self._latest = {}
        self.add(envs.tolist(), dropped, dropped)


class NextImages:
    """The images of `next_state`, kept only where they are not the next row's `state`.

    That leaves the last row of each episode and the latest of each environment. Whether two
    images are the same is found by comparing them, so nothing is assumed about episodes.
    """

    def __init__(self, states: Mapping[str, Tensor]) -> None:
        column = next(iter(states.values()))
        self.slots = torch.full((len(column),), -1, device=column.device)  # -1: see the next row
        spare = min(len(column), max(64, len(column) // 32))
        self.pools = {key: c.new_empty((spare, *c.shape[1:])) for key, c in states.items()}
        self._free = list(reversed(range(spare)))

    def put(self, row: int, images: Mapping[str, Tensor]) -> None:
        self._release(row)
        if not self._free:
            self._grow()
        self.slots[row] = slot = self._free.pop()
        for key, pool in self.pools.items():
            pool[slot] = images[key]

    def share(self, row: int, later: int, states: Mapping[str, Tensor]) -> None:
        """Drop the images of `row` if the state of `later` has them."""
        slot = int(self.slots[row])
        if all(torch.equal(pool[slot], states[key][later]) for key, pool in self.pools.items()):
            self._release(row)

    def gather(
        self, rows: Tensor, later: Tensor, states: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        slots, images = self.slots[rows], {}
        for key, pool in self.pools.items():
            own = (slots >= 0).reshape(-1, *[1] * (pool.ndim - 1))
            kept = pool.index_select(0, slots.clamp(min=0))
            images[key] = torch.where(own, kept, states[key].index_select(0, later))
        return images

    def clear(self) -> None:
        self._free += self.slots[self.slots >= 0].tolist()
        self.slots.fill_(-1)

    def kept(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The rows that have images of their own, and those images."""
        rows = (self.slots >= 0).nonzero().flatten()
        return rows, {key: pool[self.slots[rows]] for key, pool in self.pools.items()}

    def _release(self, row: int) -> None:
        if (slot := int(self.slots[row])) >= 0:
            self._free.append(slot)
            self.slots[row] = -1

    def _grow(self) -> None:
        # In few steps, because a captured update is compiled again for each.
        for key, pool in self.pools.items():
            size = min(len(self.slots), 6 * len(pool))
            self.pools[key] = pool.new_empty((size, *pool.shape[1:]))
            self.pools[key][: len(pool)] = pool
        self._free = list(reversed(range(len(pool), size)))
