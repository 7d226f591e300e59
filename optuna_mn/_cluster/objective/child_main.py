"""The ``__main__`` of a process that a worker starts by ``spawn`` or ``forkserver``."""

from optuna_mn._cluster.objective.script import start_child

if __name__ == "__mp_main__":
    __getattr__ = start_child()
