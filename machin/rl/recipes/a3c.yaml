# A3C's general recipe: A2C's, in two processes.
_BASE_: a2c.yaml
frame: A3C
frame_config:
  batch_size: 64
train:
  workers: 2
