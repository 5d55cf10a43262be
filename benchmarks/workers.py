"""Steps per second of PPO on one worker and on two, where a step costs a millisecond of CPU.

python benchmarks/workers.py

Beside them run two jobs of one worker each that send nothing: what the machine allows at best.
"""

import time
from statistics import median

import gymnasium
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import machin
from machin import distributed
from machin.distributed.collectives import exchange
from machin.distributed.launching import run_workers

ROLLOUT, ROUNDS = 2_048, 7
SETTINGS = {"epochs": 4, "batch_size": 512, "gae_lambda": 0.95}


class Costly(CartPoleEnv):
    def step(self, action):
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            pass
        return super().step(action)


def runner():
    agent = machin.PPO.init_from_config({"env": "CartPole-v1", "frame_config": SETTINGS})
    options = {"num_envs": 16, "update_every": ROLLOUT, "log_every": ROLLOUT, "progress": False}
    return machin.EnvRunner(agent, lambda: gymnasium.wrappers.TimeLimit(Costly(), 500), **options)


def work():
    torch.set_num_threads(1)
    together = runner()
    with distributed.alone():
        single = runner()

    def rate(job, active=True):
        exchange()
        start = time.perf_counter()
        if active:
            job.fit(job.state.step + ROLLOUT)
        return ROLLOUT / (time.perf_counter() - start)

    def alone(active):
        exchange()
        with distributed.alone():
            return rate(single, active)

    rounds = [
        (alone(not distributed.rank()), rate(together), sum(exchange(alone(True))))
        for _ in range(ROUNDS + 1)
    ]
    return rounds[1:]


if __name__ == "__main__":
    rounds = run_workers(work, [], 2)[0]
    print("| Job | Steps per second | Multiple of one worker |\n|---|---|---|")
    for i, name in enumerate(["One worker", "Two workers", "Two separate jobs, together"]):
        ratios = [row[i] / row[0] for row in rounds]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {median(row[i] for row in rounds):,.0f} | {spread} |")
