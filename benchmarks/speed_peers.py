"""One run of the speed benchmark with Stable-Baselines3 or SBX, in their own environment."""

import gymnasium
import stable_baselines3
import torch
import workloads as w
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

watch = w.Stopwatch()
load = watch.workload
torch.set_num_threads(1)


class Tick(BaseCallback):
    def _on_step(self):
        watch.tick(self.num_timesteps)
        return self.num_timesteps < watch.steps or watch.learning


library, policy = stable_baselines3, {"net_arch": [load.width] * 2}
options = {"learning_rate": load.learning_rate, "batch_size": load.batch_size}
if watch.name == "ppo":
    options |= {"n_steps": w.ROLLOUT, "n_epochs": w.EPOCHS, "gae_lambda": w.GAE_LAMBDA}
    options |= {"max_grad_norm": load.max_norm}
else:
    options |= {"buffer_size": w.BUFFER, "learning_starts": load.first_update}
    options |= {"train_freq": 1, "gradient_steps": 1}
if watch.name == "dqn":
    options |= {"target_update_interval": w.TARGET_EVERY, "max_grad_norm": load.max_norm}
    options |= {"exploration_final_eps": w.FINAL_EPSILON}
    options |= {"exploration_fraction": min(1, w.EXPLORATION_STEPS / watch.steps)}

if watch.contender == "sbx":
    import optax
    import sbx as library

    if watch.name == "dqn":  # its DQN has no keyword for clipping
        clip = optax.clip_by_global_norm(options.pop("max_grad_norm"))
        policy["optimizer_class"] = lambda **adam: optax.chain(clip, optax.adam(**adam))

algorithm = getattr(library, watch.name.upper())
model = algorithm(
    "MlpPolicy", load.env, policy_kwargs=policy, seed=watch.seed, device="cpu", **options
)
model.learn(watch.steps, Tick())
env = Monitor(gymnasium.make(load.env))
watch.report(float(evaluate_policy(model, env, w.EVAL_EPISODES)[0]) if watch.learning else None)
