"""The back end for torch.distributed."""

# It refuses an old torch, before any module here can fail on a name that it lacks.
import optuna_mn._compat.torch  # noqa: F401
