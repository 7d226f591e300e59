"""The ways of starting one process on each of a trial's slots."""
