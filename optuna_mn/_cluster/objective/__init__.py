"""Running an objective: `workload.py` in the driver, and `worker.py` in each rank."""
