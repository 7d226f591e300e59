"""Choosing trials: how they rank, which parameters to try next, and which to prune."""
