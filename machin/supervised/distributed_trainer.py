"""`DistributedTrainer`: a `Trainer` with DDP, which can start its own workers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from machin import distributed
from machin.arguments import checked, inherits_settings
from machin.distributed.group import launched
from machin.distributed.launching import run_workers
from machin.engine import Callback, State
from machin.engine.dispatcher import claims_callbacks
from machin.engine.events import numbers
from machin.errors import ConfigError
from machin.supervised.ezflow_forms import check_rank
from machin.supervised.replicas import wrap
from machin.supervised.sharding import DataloaderCreator
from machin.supervised.trainer import ScaledLearner, Trainer


@inherits_settings
class DistributedTrainer(Trainer):
    """A `Trainer` that runs on several processes with `DistributedDataParallel`.

    Under `torchrun` it joins that job. Otherwise `train` starts `DISTRIBUTED.WORLD_SIZE` workers.
    Those are spawned, so everything that the trainer holds must be picklable, and the program needs
    a `__main__` guard. Afterwards `model` has the trained weights.

    Args:
        train_loader_creator: Makes each rank's loader of training batches.
        val_loader_creator: Makes each rank's loader of validation batches. None trains without
            validation.

    Raises:
        ConfigError: If a setting is invalid, or if `SYNC_BATCH_NORM` or the backend "nccl" is asked
            for without a GPU.
    """

    @claims_callbacks
    @checked
    def __init__(
        self,
        cfg: Any,
        model: nn.Module,
        train_loader_creator: DataloaderCreator,
        val_loader_creator: DataloaderCreator | None = None,
        *,
        metric: Any = None,
        progress: bool = True,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        super().__init__(cfg, model, None, metric=metric, progress=progress, callbacks=callbacks)
        self._creators = train_loader_creator, val_loader_creator

    def _check_distribution(self) -> None:
        settings = self._settings.DISTRIBUTED
        if settings.SYNC_BATCH_NORM and not torch.cuda.is_available():
            raise ConfigError("DISTRIBUTED.SYNC_BATCH_NORM: PyTorch has it only for GPUs.")
        if settings.BACKEND == "nccl" and not torch.cuda.is_available():
            raise ConfigError("DISTRIBUTED.BACKEND: nccl needs GPUs. Use gloo, or leave it out.")

    def _train(self, *arguments: Any) -> State:
        settings = self._settings.DISTRIBUTED
        if launched() or distributed.world_size() > 1 or settings.WORLD_SIZE == 1:
            distributed.join(backend=settings.BACKEND)
            check_rank(settings.RANK, starts_workers=False)
            self.train_loader, self.val_loader = (
                creator and creator.get_dataloader(distributed.rank()) for creator in self._creators
            )
            return super()._train(*arguments)
        check_rank(settings.RANK, starts_workers=True)
        self.runner = None
        self.model.share_memory()  # which is how the weights come back
        address, port = settings.MASTER_ADDR, settings.MASTER_PORT or 0
        results = run_workers(
            DistributedTrainer._work, [(self, arguments)], settings.WORLD_SIZE, 0, address, port
        )
        return State(model=self.model, **results[0])

    def _place(self) -> None:
        """Each rank takes the GPU that joining gave it."""
        wanted = str(self._settings.DEVICE)
        if wanted.replace(",", "").isdecimal() or wanted.startswith("cuda") or wanted == "all":
            if wanted not in ("cuda", "all") and distributed.world_size() > 1:
                raise ConfigError("DEVICE: write cuda, and choose GPUs with CUDA_VISIBLE_DEVICES.")
            self._settings.DEVICE = "cuda" if wanted == "all" else self._settings.DEVICE
        super()._place()

    def _learner(self, loss_fn: Any, optimizer: Any, scheduler: Any) -> ScaledLearner:
        if self._settings.DISTRIBUTED.SYNC_BATCH_NORM:
            self.model = nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        learner = super()._learner(loss_fn, optimizer, scheduler)
        if distributed.world_size() > 1:
            learner.model = wrap(learner.model, self._settings.DISTRIBUTED.FIND_UNUSED_PARAMETERS)
        return learner

    @staticmethod
    def _work(job: tuple["DistributedTrainer", tuple[Any, ...]]) -> dict[str, Any]:
        # The workers got the same memory, and each needs tensors of its own.
        own = copy.deepcopy(job)
        trainer: DistributedTrainer = own[0]
        state = trainer._train(*own[1])
        if not state.rank:
            job[0].model.load_state_dict(trainer.model.state_dict())
        return {"step": state.step, "epoch": state.epoch, "metrics": numbers(state.metrics)}
