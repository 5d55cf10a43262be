# Starts from RL Baselines3 Zoo's settings.
_BASE_: ppo.yaml
env: CartPole-v1
frame_config:
  actor_learning_rate: 1.0e-3
  critic_learning_rate: 1.0e-3
  batch_size: 256
  epochs: 20
  discount: 0.98
  gae_lambda: 0.8
  normalize_state: false
  normalize_reward: false
  schedules:
    actor_learning_rate: {end: 1.0e-4}
    critic_learning_rate: {end: 1.0e-4}
    surrogate_loss_clip: {end: 0.02}
train:
  steps: 50000
  num_envs: 8
  update_every: 256
