"""Searches in jobs that mpiexec, torchrun or Slurm has launched."""
