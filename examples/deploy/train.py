"""Train a policy and export it: python train.py [FILE]. Then play.py runs it without machin.

For a run that the command line trained, `machin export RUN -o FILE` does the same.
"""

import sys

import machin
from machin.model import StochasticActor, ValueNetwork
from machin.rl import export

path = sys.argv[1] if len(sys.argv) > 1 else "cartpole.onnx"

machin.seed(0)
agent = machin.PPO(
    StochasticActor(4, 2),
    ValueNetwork(4),
    batch_size=128,
    epochs=8,
    gae_lambda=0.9,
    normalize_state=True,  # its statistics go into the file
)
with machin.EnvRunner(agent, "CartPole-v1", seed=0, num_envs=8, update_every=512) as runner:
    runner.fit(6_000)

export(agent, path, "CartPole-v1")
print(f"wrote {path}")
