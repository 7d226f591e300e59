"""The jobs that run a search: their records in the study, their notes on disk, and the queue."""
