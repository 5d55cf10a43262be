_BASE_: maddpg.yaml
env: mpe2.simple_spread_v4
frame_config:
  discount: 0.9
  reward_future_steps: 3
train:
  steps: 80000
  eval_episodes: 40
  log_every: 2000
