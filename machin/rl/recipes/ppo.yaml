# PPO's general recipe: the settings of the paper's continuous-control experiments.
frame: PPO
frame_config:
  actor_learning_rate: 3.0e-4
  critic_learning_rate: 3.0e-4
  optimizer_kwargs: {eps: 1.0e-5}
  batch_size: 64
  epochs: 10
  gae_lambda: 0.95
  gradient_max: 0.5
  normalize_state: true
  normalize_reward: true
train:
  steps: 200000
  num_envs: 4
  update_every: 2048
  eval_every: 10000
