_BASE_: ars.yaml
env: CartPole-v1
frame_config:
  directions: 4
  top_directions: 2
  learning_rate: 0.1
  noise_std: 0.2
train:
  steps: 50000
  log_every: 1000
  eval_every: 2500
  eval_episodes: 20
