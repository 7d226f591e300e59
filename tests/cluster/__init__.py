"""Searches on a `Cluster`, with real workers."""
