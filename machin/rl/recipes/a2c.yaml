# A2C's general recipe: one step on each short rollout.
frame: A2C
frame_config:
  actor_learning_rate: 7.0e-4
  critic_learning_rate: 2.0e-3
  batch_size: 128
  epochs: 1
  gae_lambda: 0.95
  gradient_max: 0.5
  normalize_state: true
  normalize_reward: true
train:
  steps: 500000
  num_envs: 8
  update_every: 128
  eval_every: 10000
