"""Train each recipe on three seeds with `machin train`, and score it with `machin eval`.

python benchmarks/scores.py [--out DIR] [--jobs N] [--only dqn] [--compile | --no-compile]

Exits with 1 if a median misses its required score. Finished runs in DIR are not repeated.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

REQUIRED = {
    ("dqn", "CartPole-v1"): 475,
    ("ppo", "CartPole-v1"): 475,
    ("sac", "Pendulum-v1"): -175,
}
SEEDS = (0, 1, 2)


def machin(*arguments: object) -> str:
    command = [sys.executable, "-m", "machin", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def score(algo: str, env: str, seed: int, out: Path, flags: list[str]) -> float:
    run = out / f"{algo}-{env}-{seed}{''.join(flags)}"
    machin("train", "--algo", algo, "--env", env, "--seed", seed, "--out", run, *flags)
    result = json.loads(machin("eval", run, "--json", "--episodes", 100, "--seed", seed))
    print(f"{run.name}: {result}", file=sys.stderr, flush=True)
    return result["mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", choices=sorted({algo for algo, _ in REQUIRED}), action="append")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    args = parser.parse_args()
    flags = {None: [], True: ["--compile"], False: ["--no-compile"]}[args.compile]
    tasks = [task for task in REQUIRED if task[0] in (args.only or task)]
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = {
            task: [pool.submit(score, *task, seed, args.out, flags) for seed in SEEDS]
            for task in tasks
        }
    print("| Algorithm | Task | Seed 0 | Seed 1 | Seed 2 | Median | Required |")
    print("|---|---|---|---|---|---|---|")
    missed = False
    for (algo, env), futures in jobs.items():
        scores = [future.result() for future in futures]
        cells = " | ".join(f"{value:.1f}" for value in (*scores, median(scores)))
        print(f"| {algo.upper()} | {env} | {cells} | {REQUIRED[algo, env]} |")
        missed |= median(scores) < REQUIRED[algo, env]
    sys.exit(missed)


if __name__ == "__main__":
    main()
