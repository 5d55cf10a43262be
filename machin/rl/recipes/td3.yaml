# TD3's general recipe: DDPG's, as in the paper.
_BASE_: ddpg.yaml
frame: TD3
