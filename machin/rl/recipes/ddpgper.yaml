# DDPGPer's general recipe: DDPG's, with priorities.
_BASE_: ddpg.yaml
frame: DDPGPer
