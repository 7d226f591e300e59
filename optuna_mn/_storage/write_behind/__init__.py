"""Keeping running trials in memory, and storing them from a background thread."""
