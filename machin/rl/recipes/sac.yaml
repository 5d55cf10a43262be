# SAC's general recipe: the settings of the paper.
frame: SAC
frame_config:
  actor_learning_rate: 3.0e-4
  critic_learning_rate: 3.0e-4
  alpha_learning_rate: 3.0e-4
  target_entropy: auto
  batch_size: 256
  replay_size: 1000000
  normalize_state: true  # or observations in large units saturate the actor
train:
  steps: 100000
  warmup_steps: 1000
  eval_every: 5000
