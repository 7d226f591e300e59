"""The `optuna-mn` command."""
