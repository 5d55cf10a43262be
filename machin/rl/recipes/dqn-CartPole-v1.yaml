# Starts from RL Baselines3 Zoo's settings.
_BASE_: dqn.yaml
env: CartPole-v1
frame_config:
  learning_rate: 2.3e-3
  batch_size: 64
  update_steps: 128
  schedules:
    epsilon: {end: 0.04, fraction: 0.16}
train:
  steps: 50000
  update_every: 256
  updates: 128
  eval_every: 2500
  eval_episodes: 20
