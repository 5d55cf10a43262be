_BASE_: gail.yaml
env: CartPole-v1
frame_config:
  normalize_state: false # with it, some seeds end up drifting off the track
train:
  steps: 40000
