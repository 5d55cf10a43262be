_BASE_: a2c.yaml
env: CartPole-v1
train:
  steps: 100000
  eval_episodes: 20
