"""Time per step and memory of the compiled DQN workload, with a small and a large full buffer."""

import os
import time
from pathlib import Path
from statistics import median

import torch
from speed_machin import build

import machin

SIZES, ROUNDS, STEPS = (100_000, 1_000_000), 15, 500


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def prepare(size):
    agent, options = build("dqn", 1, buffer=size)
    runner = machin.EnvRunner(agent, "CartPole-v1", seed=0, compile=True, progress=False, **options)
    runner.fit(1_000)
    rows = agent.replay_buffer.gather(agent.replay_buffer.all_rows())
    row_bytes = sum(
        column[0].nbytes for column in agent.replay_buffer.state_dict()["rows"].values()
    )
    before = resident()
    while agent.replay_buffer.size() < size:
        agent.store_batch(rows)
    print(f"{size:,} transitions: memory / data = {(resident() - before) / (size * row_bytes):.2f}")
    return runner


def seconds(runner):
    start = time.perf_counter()
    runner.fit(runner.state.step + STEPS)
    return time.perf_counter() - start


torch.set_num_threads(1)
small, large = map(prepare, SIZES)
ratio = median(seconds(large) / seconds(small) for _ in range(ROUNDS))
print(f"time per step, large / small = {ratio:.2f}")
