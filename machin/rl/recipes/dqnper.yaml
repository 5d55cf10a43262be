# DQNPer's general recipe: DQN's, with priorities.
_BASE_: dqn.yaml
frame: DQNPer
