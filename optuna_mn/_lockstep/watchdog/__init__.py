"""A thread on each rank that acts when a trial cannot end by its own check-ins."""
