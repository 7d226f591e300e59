"""Joining a search and its trials inside a launched job."""
