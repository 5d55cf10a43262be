_BASE_: ddpg.yaml
env: Pendulum-v1
frame_config:
  model_kwargs: [{hidden: [64, 64]}, {}, {hidden: [128, 128]}]
  batch_size: 128
  discount: 0.98
  update_rate: 0.01
  normalize_state: false
train:
  steps: 20000
  eval_every: 2000
  eval_episodes: 20
