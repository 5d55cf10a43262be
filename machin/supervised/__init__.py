"""Supervised learning on the engine. docs/supervised.md is the manual."""

from machin.supervised import models
from machin.supervised.clipping import clip_grads
from machin.supervised.data import Datasets, get_dataloaders_from_torchvision
from machin.supervised.distributed_trainer import DistributedTrainer
from machin.supervised.evaluator import Evaluator
from machin.supervised.inference import eval_model, profile_inference, run_inference, warmup
from machin.supervised.learner import Learner
from machin.supervised.metrics import (
    MAE,
    MSE,
    Accuracy,
    AverageMeter,
    EndpointError,
    FBetaMacro,
    Metric,
)
from machin.supervised.profiling import Profiler
from machin.supervised.pruning import prune_l1_structured, prune_l1_unstructured
from machin.supervised.runner import Runner
from machin.supervised.sharding import DataloaderCreator
from machin.supervised.standard import StandardLearner
from machin.supervised.trainer import Trainer
from machin.supervised.trainer_config import get_training_cfg

__all__ = [
    "MAE",
    "MSE",
    "Accuracy",
    "AverageMeter",
    "DataloaderCreator",
    "Datasets",
    "DistributedTrainer",
    "EndpointError",
    "Evaluator",
    "FBetaMacro",
    "Learner",
    "Metric",
    "Profiler",
    "Runner",
    "StandardLearner",
    "Trainer",
    "clip_grads",
    "eval_model",
    "get_dataloaders_from_torchvision",
    "get_training_cfg",
    "models",
    "profile_inference",
    "prune_l1_structured",
    "prune_l1_unstructured",
    "run_inference",
    "warmup",
]
