# Starts from RL Baselines3 Zoo's settings.
_BASE_: dqn.yaml
env: Acrobot-v1
frame_config:
  model_kwargs: [{hidden: [64, 64]}]
  learning_rate: 1.0e-3
  update_steps: 125
  schedules:
    epsilon: {end: 0.1, fraction: 0.12}
train:
  num_envs: 4
  update_every: 2
  eval_episodes: 20
  eval_every: 10000
