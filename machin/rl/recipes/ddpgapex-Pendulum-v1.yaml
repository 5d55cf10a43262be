_BASE_: ddpg-Pendulum-v1.yaml
frame: DDPGApex
train:
  workers: 3
  num_envs: 4
  update_every: 2
