_BASE_: dqnapex.yaml
env: CartPole-v1
train:
  steps: 50000
  eval_every: 2500
  eval_episodes: 20
