"""Events, callbacks, and the one training loop."""

from machin.engine.callbacks.checkpoint import CheckpointCallback
from machin.engine.callbacks.evaluation import EvaluationCallback
from machin.engine.callbacks.metrics import MetricsCallback
from machin.engine.callbacks.progress import ProgressCallback
from machin.engine.callbacks.tensorboard import TensorboardCallback
from machin.engine.dispatcher import Callback, EventDispatcher, on
from machin.engine.events import Events, State

__all__ = [
    "Callback",
    "CheckpointCallback",
    "EvaluationCallback",
    "EventDispatcher",
    "Events",
    "MetricsCallback",
    "ProgressCallback",
    "State",
    "TensorboardCallback",
    "on",
]
