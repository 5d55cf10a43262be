_BASE_: a3c.yaml
env: CartPole-v1
train:
  steps: 100000
  eval_episodes: 20
