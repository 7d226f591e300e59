"""Databases and journals, and what goes wrong with them."""
