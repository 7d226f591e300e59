"""Opening a study, its snapshot, and write-behind. Optuna's private names are in `internals`."""
