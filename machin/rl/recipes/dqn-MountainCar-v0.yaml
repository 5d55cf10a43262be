# Starts from RL Baselines3 Zoo's settings. Narrower networks may never find the goal.
_BASE_: dqn.yaml
env: MountainCar-v0
frame_config:
  learning_rate: 4.0e-3
  discount: 0.98
  replay_size: 10000
  update_steps: 300
  schedules:
    epsilon: {end: 0.07, fraction: 0.2}
train:
  steps: 120000
  update_every: 16
  updates: 8
  eval_episodes: 20
