"""The part of an `Algorithm` that takes transitions into its buffer and its normalisers."""

from collections.abc import Iterable, Mapping
from typing import Any

from machin.frame.buffers import Batch, Buffer, PrioritizedBuffer
from machin.frame.buffers.batch import as_batch, as_episode, require_finite
from machin.model.normalization import RewardNormalizer, StateNormalizer


class Storing:
    replay_buffer: Buffer
    discount: Any
    state_normalizer: StateNormalizer | None
    reward_normalizer: RewardNormalizer | None

    def store_batch(self, batch: Mapping[str, Any]) -> None:
        """Store one transition per environment. The other `store_` methods come through here."""
        batch = batch if isinstance(batch, Batch) and "env" in batch else as_batch(batch)
        if self.state_normalizer is not None:  # one such value would spoil its statistics for good
            for key, value in batch["state"].items():
                require_finite(value, f"state[{key!r}]")
        self.replay_buffer.store_batch(batch)
        if self.state_normalizer is not None:
            self.state_normalizer.observe(batch["state"])
        if self.reward_normalizer is not None:
            self._observe_rewards(self.reward_normalizer, batch)

    def _observe_rewards(self, normalizer: RewardNormalizer, batch: Batch) -> None:
        normalizer.observe(batch, self.discount)

    def _stores_as_given(self) -> bool:
        """Whether `store_batch` does nothing but copy rows, so that a runner may do it faster."""
        return (
            getattr(self.store_batch, "__func__", None) is Storing.store_batch
            and type(self.replay_buffer) in (Buffer, PrioritizedBuffer)
            and self.state_normalizer is self.reward_normalizer is None
        )

    def store_transition(self, transition: Mapping[str, Any]) -> None:
        self.store_batch(as_batch(transition, 1))

    def store_episode(self, episode: Iterable[Mapping[str, Any]]) -> None:
        """Store all the transitions, or after an error none. The last one ends the episode."""
        batches = as_episode(episode)
        if type(self).store_batch is Storing.store_batch:  # an override may add fields
            self.replay_buffer._check_all(batches)
        for batch in batches:
            self.store_batch(batch)

    def _end_episodes(self, envs: list[int] | None) -> None:
        """A resume had to start these environments anew. None: all, for other ranks than before."""
        self.replay_buffer._end_episodes(envs)
