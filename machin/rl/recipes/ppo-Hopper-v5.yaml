_BASE_: ppo.yaml
env: Hopper-v5
frame_config:
  model_kwargs: [{log_std: -0.5}, {}]
  actor_learning_rate: 5.0e-4
  critic_learning_rate: 1.0e-3
  batch_size: 128
  discount: 0.995
  schedules:
    actor_learning_rate: {end: 5.0e-5}
    critic_learning_rate: {end: 1.0e-4}
train:
  steps: 600000
  num_envs: 16
  update_every: 2048
  eval_every: 50000
  checkpoint_every: 50000
  log_every: 10000
