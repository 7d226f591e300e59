"""The back end for MPI."""
