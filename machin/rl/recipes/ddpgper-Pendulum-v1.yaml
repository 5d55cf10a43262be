_BASE_: ddpg-Pendulum-v1.yaml
frame: DDPGPer
