_BASE_: sac.yaml
env: HalfCheetah-v5
frame_config:
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 1.0e-3
  alpha_learning_rate: 1.0e-3
  discount: 0.98
  update_rate: 0.02
train:
  warmup_steps: 5000
