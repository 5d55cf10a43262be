"""Training and evaluating algorithms on environments."""

from machin.rl.evaluation import evaluate
from machin.rl.runner import EnvRunner

__all__ = ["EnvRunner", "evaluate"]
