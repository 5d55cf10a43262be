"""Whole `machin train` commands: what `compile: auto` chose, against the other choice.

python benchmarks/auto.py [--only dqn]

A run that compiles starts from an empty cache, unless its row says warm. The other choice is
stopped once it has taken as long as auto did, because it cannot be the better one by then.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPES = {"dqn": "CartPole-v1", "ppo": "CartPole-v1", "sac": "Pendulum-v1"}


def train(algo, env, out, cache, *flags, limit=None):
    """Seconds, or None if it was stopped."""
    command = [sys.executable, "-m", "machin", "train", "--algo", algo, "--env", env, "--out", out]
    variables, start = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}, time.perf_counter()
    try:
        subprocess.run(
            [*command, *flags], env=variables, timeout=limit, capture_output=True, check=True
        )
    except subprocess.TimeoutExpired:
        return None
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RECIPES, action="append")
    args = parser.parse_args()
    print("| Recipe | auto chose | Seconds | Other choice, seconds |\n|---|---|---|---|")
    for algo in args.only or RECIPES:
        env = RECIPES[algo]
        with tempfile.TemporaryDirectory() as root:
            cache = f"{root}/cache"
            auto = train(algo, env, f"{root}/auto", cache)
            if compiled := Path(cache, "machin").exists():
                other = train(algo, env, f"{root}/other", cache, "--no-compile", limit=auto)
                shown = f"more than {auto:.0f}" if other is None else f"{other:.0f}"
            else:
                cold, warm = (train(algo, env, f"{root}/{i}", cache, "--compile") for i in range(2))
                shown = f"{cold:.0f} ({warm:.0f} with a warm cache)"
        choice = "compiled" if compiled else "eager"
        print(f"| {algo.upper()}, {env} | {choice} | {auto:.0f} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
