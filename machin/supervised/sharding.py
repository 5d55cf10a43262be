"""Giving each rank its part of every batch, so that each sample counts once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import xxhash
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    Subset,
)

from machin import distributed
from machin.arguments import Count, Natural, Seed, checked
from machin.distributed.collectives import exchange, from_first
from machin.errors import ConfigError
from machin.log import logger

__all__ = ["DataloaderCreator"]

_KEPT = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator")
_KEPT_WITH_WORKERS = ("multiprocessing_context", "prefetch_factor", "persistent_workers")


class Shard(Sampler[list[Any]]):
    """One rank's part of each batch. With `dealt`, rank 0 draws the order and sends it."""

    def __init__(self, batch_sampler: Any, rank: int, ranks: int, dealt: bool) -> None:
        if (size := getattr(batch_sampler, "batch_size", ranks)) < ranks:
            raise ConfigError(f"a batch of {size} cannot be shared among {ranks} ranks.")
        self.batch_sampler, self.num_replicas = batch_sampler, ranks
        self._rank, self._dealt = rank, dealt

    def __iter__(self) -> Iterator[list[Any]]:
        batches = self.batch_sampler
        if self._dealt:
            batches = from_first(None if self._rank else [list(map(int, b)) for b in batches])
        yield from filter(None, (batch[self._rank :: self.num_replicas] for batch in batches))

    def __len__(self) -> int:
        return len(self.batch_sampler)


def shard(loader: Any) -> Any:
    """A plain `DataLoader` that is the same on every rank, split. Others count as split already."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return loader
    ranks, data, sampler = distributed.world_size(), loader.dataset, loader.sampler
    if hasattr(sampler, "num_replicas") and getattr(sampler, "total_size", 0) > len(data):  # type: ignore[arg-type]
        logger.warning("the loader's DistributedSampler repeats samples. A plain loader does not.")
    if any(hasattr(part, "num_replicas") for part in (sampler, loader.batch_sampler)):
        return loader
    chosen = data.indices if isinstance(data, Subset) else getattr(sampler, "indices", ())
    mark = len(data), xxhash.xxh3_64_hexdigest(repr(list(map(int, chosen))).encode())  # type: ignore[arg-type]
    if loader.batch_sampler is None or len({tuple(other) for other in exchange(mark)}) > 1:
        return loader
    names = _KEPT + (_KEPT_WITH_WORKERS if loader.num_workers else ())
    batches = Shard(loader.batch_sampler, distributed.rank(), ranks, dealt=True)
    return DataLoader(data, batch_sampler=batches, **{n: getattr(loader, n) for n in names})


class _Order(Sampler[int]):
    """A permutation that depends on a seed and the epoch alone, so every rank has the same."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed, self._epoch = size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        self._epoch += 1
        yield from torch.randperm(self._size, generator=generator).tolist()

    def __len__(self) -> int:
        return self._size


class DataloaderCreator:
    """Makes each rank's loader. `batch_size` is that of all ranks together.

    `world_size` is by default the number of ranks that are running.
    """

    @checked
    def __init__(
        self,
        batch_size: Count,
        shuffle: bool = True,
        num_workers: Natural = 0,
        drop_last: bool = False,
        *,
        pin_memory: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: Seed = 0,
        world_size: Count | None = None,
    ) -> None:
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last
        self.num_workers, self.pin_memory, self.collate_fn = num_workers, pin_memory, collate_fn
        self.seed, self.world_size = seed, world_size
        self._datasets: list[Dataset[Any]] = []

    def add_dataset(self, ds: Any) -> None:
        """Several are joined end to end."""
        if isinstance(ds, IterableDataset) or not (
            hasattr(ds, "__len__") and hasattr(ds, "__getitem__")
        ):
            raise ConfigError("add_dataset needs a data set with a length and indices.")
        self._datasets.append(ds)

    @checked
    def get_dataloader(self, rank: Natural = 0) -> DataLoader[Any]:
        ranks = self.world_size or distributed.world_size()
        if not self._datasets:
            raise ConfigError("the DataloaderCreator is empty. Call add_dataset first.")
        if rank >= ranks or distributed.world_size() not in (1, ranks):
            raise ConfigError(
                f"rank {rank} of {ranks} is asked for, but {distributed.world_size()} are running."
            )
        data: Any = ConcatDataset(self._datasets) if self._datasets[1:] else self._datasets[0]
        order = _Order(len(data), self.seed) if self.shuffle else range(len(data))
        batches = Shard(BatchSampler(order, self.batch_size, self.drop_last), rank, ranks, False)
        return DataLoader(
            data,
            batch_sampler=batches,
            num_workers=self.num_workers,
            collate_fn=self.collate_fn,
            pin_memory=self.pin_memory,
        )
