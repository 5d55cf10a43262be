"""A variant in a few lines: Munchausen DQN (Vieillard et al., 2020), trained by EnvRunner."""

from statistics import fmean

import machin
from machin import DQN, EnvRunner
from machin.frame import call
from machin.frame.losses import td_target
from machin.rl import evaluate


class MunchausenDQN(DQN):
    """DQN whose reward is raised by the scaled log-policy."""

    def __init__(self, *args, temperature: float = 0.03, **options):
        super().__init__(*args, **options)
        self.temperature = temperature

    def compute_target(self, batch):
        now = call(self.qnet_target, batch.state) / self.temperature
        later = call(self.qnet_target, batch.next_state) / self.temperature
        bonus = (self.temperature * now.log_softmax(1).gather(1, batch.action)).clamp(-1, 0)
        soft_value = self.temperature * later.logsumexp(1, keepdim=True)
        return td_target(batch.reward + 0.9 * bonus, soft_value, batch.terminal, self.discount)


machin.seed(0)
settings = {"batch_size": 64, "epsilon_decay": 0.999, "update_rate": 0.02, "temperature": 0.05}
agent = MunchausenDQN.init_from_config({"env": "CartPole-v1", "frame_config": settings})
state = EnvRunner(agent, "CartPole-v1", out="runs/munchausen", seed=0).fit(max_steps=4_000)
print(f"version {state.step}: return {fmean(evaluate(agent, 'CartPole-v1')):.0f}")
