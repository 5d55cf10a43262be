_BASE_: rainbow.yaml
env: CartPole-v1
frame_config:
  model_kwargs: [{hidden: [64, 64]}]
  value_min: 0
  learning_rate: 2.0e-3
  update_steps: 50
train:
  steps: 40000
  num_envs: 4
  eval_every: 2500
  eval_episodes: 20
