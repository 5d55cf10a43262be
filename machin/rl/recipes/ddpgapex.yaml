# DDPGApex's general recipe: DDPG's, with a learner and two samplers.
_BASE_: ddpg.yaml
frame: DDPGApex
train:
  workers: 3
  num_envs: 4
  update_every: 2
