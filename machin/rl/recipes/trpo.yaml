# TRPO's general recipe.
frame: TRPO
frame_config:
  batch_size: 128
  epochs: 10
  gae_lambda: 0.95
  normalize_state: true
  normalize_reward: true
train:
  steps: 200000
  num_envs: 8
  update_every: 2048
  eval_every: 10000
