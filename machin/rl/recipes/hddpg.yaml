# HDDPG's general recipe: DDPG's, with a critic that heeds bad surprises less.
_BASE_: ddpg.yaml
frame: HDDPG
frame_config:
  q_decrease_rate: 0.8
