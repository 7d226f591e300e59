"""Joining a search and its trials from a driver, which starts a small job for each trial."""
