"""Real jobs and real servers for the tests and the benchmarks."""
