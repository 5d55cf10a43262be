# MADDPG's general recipe: the paper's networks and discount, with smaller, more frequent updates.
frame: MADDPG
frame_config:
  model_kwargs: [{hidden: [64, 64]}, {}, {hidden: [64, 64]}]
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 3.0e-3
  batch_size: 256
  discount: 0.95
  gradient_max: 0.5
  update_rate: 0.01
  replay_size: 1000000
train:
  steps: 200000
  num_envs: 8
  warmup_steps: 2000
  update_every: 8
  eval_every: 10000
  eval_episodes: 20
