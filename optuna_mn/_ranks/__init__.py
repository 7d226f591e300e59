"""What the ranks of a launched job and the workers of a `Cluster` have in common."""
