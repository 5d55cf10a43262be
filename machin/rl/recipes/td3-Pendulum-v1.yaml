_BASE_: ddpg-Pendulum-v1.yaml
frame: TD3
frame_config:
  update_rate: 0.02
