"""Train each recipe with `machin train --seeds`, and score it with `machin report --episodes`.

python benchmarks/scores.py [--out DIR] [--jobs N] [--only dqn] [--task ID] [--set A.B=C]
python benchmarks/scores.py --memory gru|lstm|without

Prints a table, and draws DIR/curves.png. Exits with 1 if a median misses its required score.
Finished runs in DIR are not repeated. `--memory` takes the tasks that need it, of which one needs
`pip install popgym`; `without` trains their recipes with plain networks.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from machin import rng
from machin.config.environments import factory

SPREAD = "mpe2.simple_spread_v4"
REQUIRED = {
    ("DQN", "CartPole-v1"): 475,
    ("DQN", "Acrobot-v1"): -90,
    ("DQN", "MountainCar-v0"): -115,
    ("DQNPer", "CartPole-v1"): 475,
    ("RAINBOW", "CartPole-v1"): 475,
    ("DDPG", "Pendulum-v1"): -175,
    ("DDPGPer", "Pendulum-v1"): -175,
    ("HDDPG", "Pendulum-v1"): -175,
    ("TD3", "Pendulum-v1"): -175,
    ("SAC", "Pendulum-v1"): -175,
    ("A2C", "CartPole-v1"): 475,
    ("TRPO", "CartPole-v1"): 475,
    ("PPO", "CartPole-v1"): 475,
    ("PPO", "Pendulum-v1"): -220,
    ("PPO", "LunarLander-v3"): 220,
    ("PPO", "Hopper-v5"): 2200,
    ("GAIL", "CartPole-v1"): 450,
    ("A3C", "CartPole-v1"): 475,
    ("IMPALA", "CartPole-v1"): 475,
    ("DQNApex", "CartPole-v1"): 475,
    ("DDPGApex", "Pendulum-v1"): -200,
    ("ARS", "CartPole-v1"): 475,
    ("MADDPG", SPREAD): None,  # a cost a quarter below that of a random policy
    ("DiscreteSAC", "CartPole-v1"): 475,
    ("PQN", "CartPole-v1"): 475,
    ("PQN", "MinAtar/Breakout-v1"): 15,
    ("TQC", "Pendulum-v1"): -175,
    ("CrossQ", "Pendulum-v1"): -175,
    ("SAC", "MountainCarContinuous-v0"): 90,
    ("TQC", "LunarLanderContinuous-v3"): 250,
    ("TQC", "BipedalWalker-v3"): 300,
    ("SAC", "HalfCheetah-v5"): 5000,
    ("TQC", "HalfCheetah-v5"): 6500,
    ("DQN", "BitFlip-v0"): 0.9,
    ("SAC", "PointMaze_UMaze-v3"): 0.9,
}
ONE_SEED = {("PQN", "MinAtar/Breakout-v1"), ("TQC", "BipedalWalker-v3"), ("TQC", "HalfCheetah-v5")}
WITH_MEMORY = {
    ("PPO", "CartPoleNoVel-v1"): 475,
    ("DQN", "CartPoleNoVel-v1"): 400,
    ("SAC", "PendulumNoVel-v1"): -220,
    ("TD3", "PendulumNoVel-v1"): -220,
    ("PPO", "popgym-RepeatPreviousEasy-v0"): 0.9,
}
PLAIN_NETWORK = ("memory=null", "memory_width=64")
WITH_WORKERS = ("A3C", "IMPALA", "DQNApex", "DDPGApex")
WITH_GOALS = ("BitFlip-v0", "PointMaze_UMaze-v3")
SEEDS, EPISODES, EXPERT_EPISODES = (0, 1, 2), 100, 10


def machin(*arguments: object) -> str:
    command = [sys.executable, "-m", "machin", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def without_memory(algo: str) -> list[str]:
    names = ["qnet"] if algo == "DQN" else ["actor", "critic"]
    keys = [f"model_kwargs.{name}.{setting}" for name in names for setting in PLAIN_NETWORK]
    keys += ["sequence_length=null"] + ["burn_in=null"] * (algo != "PPO")
    return ["--memory=gru", *(f"--set=frame_config.{key}" for key in keys)]


def train(algo: str, env: str, out: Path, flags: list[str], jobs: int) -> float:
    """Returns the minutes that a run took."""
    seeds, start = SEEDS[:1] if (algo, env) in ONE_SEED else SEEDS, time.time()
    command = ["train", "--algo", algo, "--env", env, *flags]
    if algo == "GAIL":  # its expert is a PPO, recorded on other episodes than the test's
        machin("train", "--algo", "PPO", "--env", env, "--out", expert := out.with_name(".expert"))
        file = expert / "demonstrations.npz"
        machin("eval", expert, "--episodes", EXPERT_EPISODES, "--seed", 100, "--record", file)
        command += ["--set", f"frame_config.demonstrations={file}"]
    if algo in WITH_WORKERS:  # which take all the CPUs for one run
        for seed in seeds:
            machin(*command, "--seed", seed, "--out", out / f"seed-{seed}")
    else:
        machin(*command, "--seeds", ",".join(map(str, seeds)), "--jobs", jobs, "--out", out)
    turns = len(seeds) if algo in WITH_WORKERS else -(-len(seeds) // jobs)
    if not (timed := out / "minutes").exists():
        timed.write_text(f"{(time.time() - start) / 60 / turns:.1f}")
    return float(timed.read_text())


def random_return(name: str, seed: int) -> float:
    """Of uniformly random actions, on the episodes that `score` plays."""
    total = 0.0
    with factory(name)() as env:
        env.action_space.seed(seed)
        for episode in rng.derive(seed, rng.Stream.TEST, EPISODES):
            env.reset(seed=episode)
            ended = False
            while not ended:
                _, reward, terminal, truncated, _ = env.step(env.action_space.sample())
                total, ended = total + reward, terminal or truncated
    return total / EPISODES


def print_row(*cells: object) -> None:
    shown = (f"{c:.{1 + (abs(c) <= 1)}f}" if isinstance(c, float) else str(c) for c in cells)
    print(f"| {' | '.join(shown)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = sorted({algo.lower() for algo, _ in REQUIRED})
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", type=str.lower, choices=names, action="append")
    parser.add_argument("--task", action="append", help="An environment's id.")
    parser.add_argument("--set", action="append", default=[], help="As for `machin train`.")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--memory", choices=["gru", "lstm", "without"])
    args = parser.parse_args()
    flags = {None: [], True: ["--compile"], False: ["--no-compile"]}[args.compile]
    flags += [f"--set={assignment}" for assignment in args.set]
    print_row("Algorithm", "Task", "Steps", "Minutes", "Scores by seed", "Median", "Required")
    print(f"|{'---|' * 7}")
    missed, folders = False, []
    for (algo, env), goal in (WITH_MEMORY if args.memory else REQUIRED).items():
        if algo.lower() not in (args.only or names) or env not in (args.task or [env]):
            continue
        name = "-".join([algo.lower(), env, *filter(None, [args.memory]), *flags])
        folders.append(out := args.out / name.replace("/", "-"))
        memory = [f"--memory={args.memory}"] if args.memory else []
        memory = without_memory(algo) if args.memory == "without" else memory
        minutes = train(algo, env, out, memory + flags, args.jobs)
        options = ["--json", "--episodes", EPISODES, "--jobs", args.jobs]
        options += ["--metric", "eval_success_rate"] * (env in WITH_GOALS)
        (row,) = json.loads(machin("report", out, *options))
        if goal is None:
            goal = round(0.75 * fmean(random_return(env, seed) for seed in SEEDS), 1)
        missed |= (miss := row["median"] < goal)
        scores = ", ".join(f"{score:.{1 + (abs(score) <= 1)}f}" for score in row["scores"])
        required = f"{goal}" + " (missed)" * miss
        print_row(algo, env, f"{row['steps']:,}", f"{minutes}", scores, row["median"], required)
    machin("plot", *folders, "-o", args.out / "curves.png")
    sys.exit(missed and args.memory != "without")


if __name__ == "__main__":
    main()
