"""The settings that every contender of the speed benchmark shares, and how a run is measured."""

import json
import resource
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    env: str
    width: int
    batch_size: int
    learning_rate: float
    max_norm: float | None
    first_update: int  # the step at which training starts
    timed: tuple[int, int]  # the steps between which the steady state is measured
    learning_steps: int  # the length of the run whose return is reported


WORKLOADS = {
    "dqn": Workload("CartPole-v1", 64, 64, 1e-3, 10.0, 100, (500, 3_500), 15_000),
    "ppo": Workload("CartPole-v1", 64, 64, 3e-4, 0.5, 2_048, (4_097, 8_193), 20_480),
    "sac": Workload("Pendulum-v1", 256, 256, 1e-3, None, 100, (150, 450), 4_000),
}
ROLLOUT, EPOCHS, GAE_LAMBDA = 2_048, 10, 0.95
TARGET_EVERY, FINAL_EPSILON, EXPLORATION_STEPS = 250, 0.05, 3_000
BUFFER, EVAL_EPISODES = 100_000, 20


class Stopwatch:
    """Reads a worker's arguments: workload, contender, seed, "time" or "learn", launch time."""

    def __init__(self) -> None:
        self.name, self.contender, seed, purpose, launched = sys.argv[1:]
        self.seed, self.learning, self._launched = int(seed), purpose == "learn", float(launched)
        self.workload = WORKLOADS[self.name]
        self.steps = self.workload.learning_steps if self.learning else self.workload.timed[1]
        self._times = dict.fromkeys((self.workload.first_update + 2, *self.workload.timed))

    def tick(self, step: int) -> None:
        if step in self._times:
            self._times[step] = time.time()

    def report(self, mean_return: float | None) -> None:
        trained, start, end = self._times.values()
        first, last = self.workload.timed
        result = {
            "steps_per_second": (last - first) / (end - start),
            "start_up": trained - self._launched,
            "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            "return": mean_return,
        }
        print(json.dumps(result))
