# RAINBOW's general recipe. Set value_min and value_max to the task's discounted returns.
frame: RAINBOW
frame_config:
  model_kwargs: [{hidden: [128, 128]}]
  value_min: -100
  value_max: 100
  batch_size: 64
  gradient_max: 10
  replay_size: 100000
  update_steps: 125
  priority_kwargs: {alpha: 0.5, beta_increment_per_sampling: 2.5e-5}
  schedules:
    epsilon: {start: 0, end: 0} # the noisy layers explore
train:
  steps: 100000
  warmup_steps: 1000
  update_every: 2
  eval_every: 5000
