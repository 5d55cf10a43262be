import pickle

import numpy as np
import pytest
import torch

from machin import ConfigError
from machin.frame.buffers import Buffer, PrioritizedBuffer
from machin.frame.buffers.sum_tree import SumTree
from test.helpers import transition


def filled(capacity, count, **options):
    buffer = PrioritizedBuffer(capacity, **{"epsilon": 1, "alpha": 0.5} | options)
    buffer.store_episode([transition([0], 0, reward, [0]) for reward in range(count)])
    return buffer


def shares(buffer):
    rewards = buffer.sample_batch(10_000).reward.flatten().long()
    return pytest.approx((rewards.bincount() / 10_000).tolist(), abs=2e-4)


@pytest.mark.parametrize("size", [1, 31, 32, 33, 1024, 1025, 40_000])
def test_tree_agrees_with_a_running_sum(size):
    random, tree, leaves = np.random.default_rng(0), SumTree(size), np.zeros(size)
    for count in (size, 5, 50):
        indices = np.unique(random.integers(size, size=count))
        leaves[indices] = random.integers(1, 9, len(indices))
        tree.set(indices, leaves[indices])
    masses = np.arange(0, leaves.sum(), 0.5)
    assert tree.total() == leaves.sum()
    assert (tree.find(masses) == np.searchsorted(leaves.cumsum(), masses, "right")).all()
    assert tree.find(np.array([leaves.sum() * 1.001])) == leaves.nonzero()[0][-1]


def test_rows_are_sampled_and_weighted_as_in_the_paper():
    buffer = filled(5, 3, beta=0.5, beta_increment_per_sampling=0.3)
    buffer.update_priority([0, -8, 15], [0, 1, 2])  # priorities 1, 3 and 4
    batch = buffer.sample_batch(8)
    assert batch.buffer_row.flatten().tolist() == [0, 1, 1, 1, 2, 2, 2, 2]
    weights = (3 * torch.tensor([1, 3, 3, 3, 4, 4, 4, 4]) / 8) ** -0.5
    torch.testing.assert_close(batch.importance_weight, (weights / weights.max())[:, None])
    assert buffer.beta == 0.8
    assert shares(buffer) == [1 / 8, 3 / 8, 4 / 8]
    assert buffer.beta == 1


def test_new_row_gets_the_highest_priority_and_replaces_the_old_one():
    buffer = filled(2, 2)
    buffer.update_priority([0, 8], [0, 1])
    buffer.update_priority([0], [1])
    buffer.store_transition(transition([0], 0, 2, [0]))
    assert shares(buffer) == [0, 1 / 4, 3 / 4]
    buffer.clear()
    buffer.store_transition(transition([0], 0, 0, [0]))
    assert shares(buffer) == [1]


@pytest.mark.parametrize("capacity", [3, 40])
def test_priorities_stay_with_their_rows_in_any_capacity(capacity):
    saved, other = filled(3, 4), PrioritizedBuffer(capacity)
    saved.update_priority([0, 8, 15], [0, 1, 2])  # the rewards 3, 1 and 2
    other.load_state_dict(pickle.loads(pickle.dumps(saved)).state_dict())
    assert shares(other) == [0, 3 / 8, 4 / 8, 1 / 8]


@pytest.mark.parametrize(
    ("errors", "rows"), [([np.nan], [0]), ([1, 2], [0]), ([1], [2]), ([1], [-1]), ([0], [0.5])]
)
def test_bad_priorities_change_nothing(errors, rows):
    buffer = filled(5, 2)
    with pytest.raises(ConfigError, match="update_priority"):
        buffer.update_priority(errors, rows)
    assert shares(buffer) == [0.5, 0.5]


def test_priorities_are_neither_dropped_nor_invented_on_loading():
    with pytest.raises(ConfigError, match="saved with priorities"):
        Buffer(5).load_state_dict(filled(5, 2).state_dict())
    with pytest.raises(ConfigError, match="saved without priorities"):
        filled(5, 2).load_state_dict(Buffer(5).state_dict())
