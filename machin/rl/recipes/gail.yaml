# GAIL's general recipe. Set frame_config.demonstrations to a file from `machin eval --record`.
# It does not evaluate, because choosing the best version would use the true reward.
frame: GAIL
frame_config:
  model_kwargs: [{hidden: [64, 64], activation: tanh}]
  batch_size: 256
  discriminator_update_times: 4
  discriminator_learning_rate: 5.0e-4
  normalize_state: true
  normalize_reward: true
  constrained_policy_optimization:
    frame: PPO
    frame_config:
      batch_size: 256
      epochs: 10
      gae_lambda: 0.95
      gradient_max: 0.5
      schedules: # the game between the two keeps circling unless the policy slows down
        actor_learning_rate: {end: 1.0e-5}
train:
  steps: 200000
  num_envs: 8
  update_every: 1024
