"""Optuna's journal file, made safe for many jobs on a shared file system."""
