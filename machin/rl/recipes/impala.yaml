# IMPALA's general recipe: a learner and two samplers, with one step on each round of rollouts.
frame: IMPALA
frame_config:
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 2.0e-3
  rollout_steps: 16
  batch_size: 256
  gae_lambda: 0.95
  normalize_advantage: true
  entropy_bonus: 0.005
  gradient_max: 0.5
  normalize_state: true
  normalize_reward: true
train:
  steps: 500000
  workers: 3
  num_envs: 16
  update_every: 256
  log_every: 5000
  eval_every: 10000
