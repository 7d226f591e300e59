"""Deciding which trials run, and recording their ends. Nothing here knows about ranks."""
