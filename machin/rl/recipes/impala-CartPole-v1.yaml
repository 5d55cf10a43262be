_BASE_: impala.yaml
env: CartPole-v1
train:
  steps: 150000
  eval_episodes: 20
