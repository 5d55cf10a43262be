"""Sampling in proportion to weights that keep changing."""

import numpy as np

# A wide tree is shallow, and each level costs a few NumPy calls whatever the batch size.
_WIDTH = 32


class SumTree:
    """`size` non-negative leaves, read and written in batches.

    A node is always summed afresh from its children, so no rounding error builds up, and equal
    leaves give an equal tree however they were reached.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # the leaves first; a row holds one node's children
        while not self._levels or size > 1:
            size = -(-size // _WIDTH)
            self._levels.append(np.zeros((size, _WIDTH)))

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0].reshape(-1)

    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        for level in self._levels:
            level.reshape(-1)[indices] = values
            indices = indices // _WIDTH
            if len(indices) > len(level):
                indices = np.arange(len(level))
            values = level[indices].sum(1)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """For each mass below the total, the first leaf whose running sum exceeds it."""
        nodes, each = np.zeros(len(masses), np.int64), np.arange(len(masses))
        for level in reversed(self._levels):
            sums = level[nodes].cumsum(1)
            # Rounding must not carry a mass past the last child that has any weight.
            masses = np.minimum(masses, np.nextafter(sums[:, -1], 0))
            child = (sums > masses[:, None]).argmax(1)
            masses = masses - np.where(child, sums[each, child - 1], 0)
            nodes = nodes * _WIDTH + child
        return nodes
