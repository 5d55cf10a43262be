# Starts from RL Baselines3 Zoo's settings.
_BASE_: ppo.yaml
env: Pendulum-v1
frame_config:
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 1.0e-3
  batch_size: 128
  discount: 0.92
train:
  steps: 100000
  num_envs: 8
  update_every: 1600
  eval_episodes: 20
  log_every: 1600
