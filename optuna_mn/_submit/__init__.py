"""Running one line in several Slurm jobs: the submission, and what runs around the line."""
