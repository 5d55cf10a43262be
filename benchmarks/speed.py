"""Environment steps per second, beside Stable-Baselines3 and SBX. `make bench` runs this.

Every run is a process of its own, pinned to one core, and the contenders take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from workloads import WORKLOADS

CONTENDERS = ("compiled", "eager", "sb3", "sbx")
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    "JAX_PLATFORMS": "cpu",
}


def run(args, cache, name, contender, seed, purpose):
    ours = contender in ("compiled", "eager")
    script = Path(__file__).with_name("speed_machin.py" if ours else "speed_peers.py")
    command = [sys.executable if ours else args.peers, script, name, contender, seed, purpose]
    pin = ["taskset", "--cpu-list", max(os.sched_getaffinity(0))] if purpose == "time" else []
    done = subprocess.run(
        list(map(str, [*pin, *command, time.time()])),
        env=os.environ | ONE_THREAD | ({"TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SystemExit(f"{name}, {contender} failed:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(name, contender, result, file=sys.stderr, flush=True)
    return result


def table(title, header, rows):
    print(f"\n{title}\n\n| Workload | {' | '.join(header)} |\n|{'---|' * (len(header) + 1)}")
    for name, cells in rows.items():
        print(f"| {name.upper()} | {' | '.join(cells)} |", flush=True)


def spread(values, digits):
    low, middle, high = (f"{v:,.{digits}f}" for v in (min(values), median(values), max(values)))
    return f"{middle} ({low} to {high})"


def measure_time(args):
    runs, cold = defaultdict(list), {}
    for name in args.only:
        with tempfile.TemporaryDirectory() as cache:
            cold[name] = run(args, cache, name, "compiled", 0, "time")
            for seed in range(args.repeats):
                for contender in CONTENDERS:
                    runs[name, contender].append(run(args, cache, name, contender, seed, "time"))

    def values(name, contender, key="steps_per_second"):
        return [result[key] for result in runs[name, contender]]

    def ratios(name, ours, peer):
        return [a / b for a, b in zip(values(name, ours), values(name, peer), strict=True)]

    pairs = [("compiled", "sb3"), ("compiled", "sbx"), ("eager", "sb3")]
    rows = {n: [spread(ratios(n, *pair), 2) for pair in pairs] for n in args.only}
    table("Speed as a ratio within each round", [" / ".join(pair) for pair in pairs], rows)
    rows = {n: [spread(values(n, c), 0) for c in CONTENDERS] for n in args.only}
    table("Steps per second", CONTENDERS, rows)
    for key, title in (
        ("start_up", "Seconds until the first update is done"),
        ("memory", "Peak MiB"),
    ):
        rows = {
            n: [
                f"{v:.1f}" for v in (cold[n][key], *(median(values(n, c, key)) for c in CONTENDERS))
            ]
            for n in args.only
        }
        table(title, ["cold cache", "warm cache", *CONTENDERS[1:]], rows)


def measure_returns(args):
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = {
            name: [pool.submit(run, args, None, name, c, 0, "learn") for c in CONTENDERS]
            for name in args.only
        }
    rows = {name: [f"{job.result()['return']:.0f}" for job in row] for name, row in jobs.items()}
    table("Mean return of the greedy policy after a longer run, seed 0", CONTENDERS, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has peers.txt installed")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--measure", nargs="+", choices=["time", "returns"], default=["time", "returns"]
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2, help="for the returns, which are not timed")
    args = parser.parse_args()
    if "time" in args.measure:
        measure_time(args)
    if "returns" in args.measure:
        measure_returns(args)


if __name__ == "__main__":
    main()
