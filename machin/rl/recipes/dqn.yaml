# DQN's general recipe: a starting point for tasks with small vector observations.
frame: DQN
frame_config:
  model_kwargs: [{hidden: [256, 256]}]
  criterion: SmoothL1Loss
  learning_rate: 6.3e-4
  batch_size: 128
  gradient_max: 10
  replay_size: 100000
  update_steps: 250
  schedules:
    epsilon: {end: 0.05, fraction: 0.12}
train:
  steps: 100000
  warmup_steps: 1000
  eval_every: 5000
