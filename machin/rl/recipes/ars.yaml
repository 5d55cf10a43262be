# ARS's general recipe: a linear policy, as in the paper.
frame: ARS
frame_config:
  model_kwargs: [{hidden: []}]
  directions: 8
  top_directions: 4
train:
  steps: 1000000
  log_every: 5000
  eval_every: 20000
