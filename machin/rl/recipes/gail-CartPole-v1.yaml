_BASE_: gail.yaml
env: CartPole-v1
train:
  steps: 40000
