_BASE_: dqnper.yaml
env: CartPole-v1
frame_config:
  model_kwargs: [{hidden: [128, 128]}]
  learning_rate: 2.3e-3
  batch_size: 64
  update_steps: 128
  priority_kwargs: {beta_increment_per_sampling: 2.5e-5}
  schedules:
    epsilon: {end: 0.04, fraction: 0.16}
train:
  steps: 50000
  num_envs: 4
  update_every: 256
  updates: 128
  eval_every: 2500
  eval_episodes: 20
