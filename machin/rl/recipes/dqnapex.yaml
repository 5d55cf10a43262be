# DQNApex's general recipe: a learner and two samplers.
frame: DQNApex
frame_config:
  model_kwargs: [{hidden: [128, 128]}]
  criterion: SmoothL1Loss
  learning_rate: 1.0e-3
  batch_size: 64
  gradient_max: 10
  replay_size: 100000
  update_steps: 100
  priority_kwargs: {beta_increment_per_sampling: 2.5e-5}
train:
  steps: 200000
  workers: 3
  num_envs: 8
  warmup_steps: 1000
  update_every: 4
  eval_every: 5000
