# Starts from RL Baselines3 Zoo's settings.
_BASE_: sac.yaml
env: Pendulum-v1
frame_config:
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 1.0e-3
  alpha_learning_rate: 1.0e-3
  normalize_state: false
train:
  steps: 20000
  warmup_steps: 256
  eval_every: 2000
  eval_episodes: 20
