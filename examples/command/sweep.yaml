# optuna-mn run --config sweep.yaml --ranks 4 --ranks-per-trial 2 --step epoch
program: train.py
method: bayes
run_cap: 20
metric:
  name: val_loss
  goal: minimize
parameters:
  lr:
    distribution: log_uniform_values
    min: 1e-4
    max: 1e-1
  optimizer:
    values: [adam, sgd]
  momentum:
    min: 0.0
    max: 0.95
    when: {optimizer: sgd}
early_terminate:
  type: hyperband
  min_iter: 3
command:
  - ${interpreter}
  - ${program}
  - ${args}
  - --out={checkpoint_dir}
