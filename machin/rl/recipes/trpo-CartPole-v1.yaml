_BASE_: trpo.yaml
env: CartPole-v1
frame_config:
  gae_lambda: 0.98
  damping: 0.01
train:
  steps: 60000
  update_every: 1024
  eval_episodes: 20
