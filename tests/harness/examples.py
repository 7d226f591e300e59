"""Sparing the examples that resume most of their five trials."""

import optuna

SEEDED = 3


def seed_resuming_study(folder, name):
    """Store finished trials, and return a function that finds the next one's checkpoint."""
    storage = optuna.storages.RDBStorage(f"sqlite:///{folder}/resume.db")
    study = optuna.create_study(study_name=f"{name}-resume", storage=storage, direction="maximize")
    study.add_trials([optuna.create_trial(value=0)] * SEEDED)
    storage.engine.dispose()
    return lambda: list(folder.glob(f"checkpoints/*/trial-{SEEDED}/latest"))
