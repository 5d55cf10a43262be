_BASE_: ppo.yaml
env: LunarLander-v3
frame_config:
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 1.0e-3
  batch_size: 128
  epochs: 8
  discount: 0.999
  gae_lambda: 0.98
  entropy_bonus: 0.01
  schedules:
    actor_learning_rate: {end: 1.0e-4}
    critic_learning_rate: {end: 1.0e-4}
train:
  steps: 500000
  num_envs: 16
  update_every: 4096
  eval_every: 50000
  eval_episodes: 20
  checkpoint_every: 50000
  log_every: 10000
