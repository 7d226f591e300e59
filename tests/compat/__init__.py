"""Older and newer releases of Optuna, torch and their libraries."""
