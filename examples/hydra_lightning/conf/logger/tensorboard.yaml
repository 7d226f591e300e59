_target_: lightning.pytorch.loggers.TensorBoardLogger
# The curves are outside the trials' folders, which `keep_checkpoints` deletes.
save_dir: ${hydra:runtime.cwd}/logs
name: ${name}
