# DDPG's general recipe: the rates and the noise that Fujimoto et al. (2018) use for it.
frame: DDPG
frame_config:
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 1.0e-3
  replay_size: 1000000
  normalize_state: true  # or observations in large units saturate the actor
train:
  steps: 100000
  warmup_steps: 1000
  eval_every: 5000
