defaults:
  - logger: tensorboard
  - _self_

name: digits
seed: 0
trials: 8
ranks: 2
ranks_per_trial: 1

model:
  _target_: classifier.Classifier
  width: 64
  # This follows the width that each trial sets.
  bottleneck: ${half:${.width}}
  lr: 0.01

data:
  _target_: digits.Digits
  batch_size: 64

trainer:
  max_epochs: 8
  log_every_n_steps: 10
  enable_progress_bar: false
