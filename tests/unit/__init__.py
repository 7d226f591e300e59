"""Decisions and parsers, tested in pytest's own process."""
